import type { AnyModel } from "@anywidget/types";

const PIECE_BYTES = 1 << 20; // Well under the limit of Jupyter's socket.

type Receipt = { type: string; path?: string | null; failed?: boolean };

/** Send a file to the kernel a piece at a time. Gives its path there, or null if the kernel could not write it. */
export async function upload(
  model: Pick<AnyModel, "on" | "off" | "send">,
  file: File,
  onProgress: (share: number) => void,
): Promise<string | null> {
  let resolve = (_: Receipt) => {};
  const onMessage = (receipt: Receipt) => receipt.type === "uploaded" && resolve(receipt);
  model.on("msg:custom", onMessage);
  try {
    for (let start = 0; ; start += PIECE_BYTES) {
      onProgress(start / (file.size || 1));
      const piece = await file.slice(start, start + PIECE_BYTES).arrayBuffer();
      const last = start + PIECE_BYTES >= file.size;
      const receipt = await new Promise<Receipt>((received) => {
        resolve = received;
        model.send({ type: "upload", name: file.name, first: start === 0, last }, undefined, [piece]);
      });
      if (last || receipt.failed) return receipt.path ?? null;
    }
  } finally {
    model.off("msg:custom", onMessage);
  }
}
