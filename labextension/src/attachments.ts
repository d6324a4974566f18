import { element } from "./dom";

// All of a message must fit through Jupyter's socket, which takes 10 MB.
const MOST_IMAGES = 4;
const MOST_BYTES = 1_500_000;
const LONGEST_EDGE = 2048;

/** A photo is scaled down first. No model would have read more of it. */
async function dataUrl(file: File): Promise<string> {
  const bitmap = await createImageBitmap(file);
  let blob: Blob = file;
  if (file.size > MOST_BYTES) {
    const scale = Math.min(1, LONGEST_EDGE / Math.max(bitmap.width, bitmap.height));
    const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
    const context = Object.assign(canvas.getContext("2d")!, { fillStyle: "white" });
    context.fillRect(0, 0, canvas.width, canvas.height);
    context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
    blob = await canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
  }
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result as string), onerror: reject });
    reader.readAsDataURL(blob);
  });
}

/** The images that go with the next message: chosen, pasted or dropped. */
export class Attachments {
  readonly root = element("div", { className: "tune-images tune-attached" });
  private readonly chooser = element("input", { type: "file", accept: "image/*", multiple: true, hidden: true });
  readonly controls = [this.chooser, element("button", { onclick: () => this.chooser.click() }, "Add image")];
  private images: string[] = [];
  private sent: string[] = [];

  constructor(private readonly complain: (text: string) => void) {
    this.chooser.onchange = () => {
      void this.add([...this.chooser.files!]);
      this.chooser.value = "";
    };
  }

  get count() {
    return this.images.length;
  }

  takeFrom(box: HTMLElement) {
    const receive = (event: Event, given: DataTransfer | null) => {
      const files = [...(given?.files ?? [])].filter(({ type }) => type.startsWith("image/"));
      if (!files.length) return;
      event.preventDefault();
      event.stopPropagation();
      void this.add(files);
    };
    box.addEventListener("paste", (event) => receive(event, event.clipboardData));
    box.addEventListener("drop", (event) => receive(event, event.dataTransfer));
  }

  take(): string[] {
    this.sent = this.images;
    this.show([]);
    return this.sent;
  }

  /** The last message got no answer. */
  giveBack() {
    this.show([...this.sent.splice(0), ...this.images]);
  }

  private async add(files: File[]) {
    this.complain("");
    for (const file of files) {
      if (this.count >= MOST_IMAGES) return this.complain(`A message takes at most ${MOST_IMAGES} images here.`);
      try {
        const image = await dataUrl(file);
        this.show([...this.images, image]);
      } catch {
        this.complain(`${file.name} could not be read as an image. Save it as JPEG or PNG.`);
      }
    }
  }

  private show(images: string[]) {
    this.images = images;
    const buttons = images.map((src, index) =>
      element(
        "button",
        { title: "Remove", ariaLabel: `Remove image ${index + 1}`, onclick: () => this.show(images.filter((_, at) => at !== index)) },
        element("img", { src, alt: "" }),
      ),
    );
    this.root.replaceChildren(...buttons);
  }
}
