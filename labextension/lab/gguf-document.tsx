/** Opens a GGUF as a document whose content is never fetched, copied or saved. */
import { ABCWidgetFactory, Base64ModelFactory, DocumentModel, type DocumentRegistry, DocumentWidget } from "@jupyterlab/docregistry";
import { ReactWidget } from "@jupyterlab/ui-components";
import * as React from "react";
import { GgufViewer } from "./gguf-viewer";
import { ggufIcon } from "./icons";
import type { Server } from "./server";

const GGUF = "gguf";
const MODEL = "tune-magics-gguf";
export const VIEWER = "GGUF Viewer";

class EmptyModel extends DocumentModel {
  constructor() {
    // JupyterLab copies each document that it opens to a checkpoint, unless the model is collaborative.
    super({ collaborationEnabled: true });
    this.readOnly = true;
  }

  /** Saving writes this string over the file. */
  toString(): string {
    throw new Error("A GGUF cannot be saved from its viewer.");
  }
}

class EmptyModelFactory extends Base64ModelFactory {
  get name(): string {
    return MODEL;
  }

  /** Without a format, JupyterLab asks for neither the content nor its hash. */
  get fileFormat() {
    return null;
  }

  createNew(): EmptyModel {
    return new EmptyModel();
  }
}

class Content extends ReactWidget {
  constructor(
    private readonly context: DocumentRegistry.Context,
    private readonly server: Server,
  ) {
    super();
    this.addClass("tune-lab");
    this.addClass("tune-lab-gguf");
    this.node.tabIndex = -1;
    context.pathChanged.connect(() => this.update(), this);
    context.fileChanged.connect(() => this.update(), this);
  }

  render() {
    const { path, contentsModel } = this.context;
    return contentsModel && <GgufViewer key={`${path} ${contentsModel.last_modified}`} path={path} server={this.server} />;
  }
}

export class GgufFactory extends ABCWidgetFactory<DocumentWidget> {
  constructor(private readonly server: Server) {
    super({ name: VIEWER, modelName: MODEL, fileTypes: [GGUF], defaultFor: [GGUF], readOnly: true });
  }

  addTo(registry: DocumentRegistry): void {
    registry.addFileType({
      name: GGUF,
      displayName: "GGUF model",
      extensions: [".gguf"],
      mimeTypes: ["application/octet-stream"],
      fileFormat: "base64",
      icon: ggufIcon,
    });
    registry.addModelFactory(new EmptyModelFactory(false));
    registry.addWidgetFactory(this);
  }

  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget {
    const widget = new DocumentWidget({ context, content: new Content(context, this.server) });
    widget.title.icon = ggufIcon;
    widget.toolbar.hide(); // It is empty.
    return widget;
  }
}
