/** Draws a cell's card or panel from the server, so that it needs no kernel. */
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { IRenderMime } from "@jupyterlab/rendermime";
import { Panel } from "@lumino/widgets";
import { mount, unmount } from "../mount";
import type { JobRow, SweepTable } from "../protocol";
import type { Notebooks } from "./notebooks";

export const MIME = "application/vnd.jupyter-preempt.view+json";
const WIDGET = "application/vnd.jupyter.widget-view+json";

export class Output extends Panel implements IRenderMime.IRenderer {
  private model?: IRenderMime.IMimeModel;
  private shown = false;
  private stop?: () => void;

  constructor(private notebooks: Notebooks) {
    super();
    this.addClass("preempt-output");
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.model = model;
    this.drawSoon();
    return Promise.resolve();
  }

  protected onAfterAttach(): void {
    this.drawSoon();
  }

  private drawSoon(): void {
    void this.notebooks.link.tried.then(() => setTimeout(() => this.draw()));
  }

  private get notebook(): NotebookPanel | null {
    return this.notebooks.tracker.find((panel) => panel.contains(this)) ?? null;
  }

  private draw(): void {
    const { model, notebook } = this;
    if (this.isDisposed || this.shown || !model) return;
    const subject = model.data[MIME] as Record<string, unknown> | null;
    const job = typeof subject?.job === "string" ? subject.job : null;
    const sweep = subject?.sweep === true;
    const port = Number.isInteger(subject?.port) ? (subject!.port as number) : undefined;
    const others = Array.isArray(subject?.others) ? subject.others.map(String) : undefined;
    const { link } = this.notebooks;
    const key = `${sweep ? "sweep" : "job"}/${job}`;
    if (job && !port && !others && link.places)
      this.stop ??= link.watch(key, () => this.keepSummary(key));
    // Until JupyterLab has drawn a cell, its outputs cannot tell which notebook they are in.
    if (!notebook && !this.isAttached) return;
    this.shown = true;
    const registry = notebook?.content.rendermime;
    const inKernel = model.trusted && WIDGET in model.data && registry?.getFactory(WIDGET);
    if (
      link.places?.home !== subject?.home &&
      registry &&
      inKernel &&
      this.isFromThisKernel(model)
    ) {
      // The server does not see the kernel's jobs.
      const widget = registry.createRenderer(WIDGET);
      this.addWidget(widget);
      void widget.renderModel(model);
      return;
    }
    const text = model.data["text/plain"];
    const saved = typeof text === "string" ? text : "";
    if (!link.places) {
      const advice = "The server does not have jupyter-preempt, so this is as it was when saved.";
      this.node.append(
        Object.assign(document.createElement("pre"), { textContent: saved }),
        advice,
      );
      return;
    }
    mount(this.node, this.notebooks.hostFor(notebook), { job, sweep, port, others }, saved);
  }

  /** Keep the widget out of the saved output: with a later kernel, it would only show an error. */
  private isFromThisKernel(model: IRenderMime.IMimeModel): boolean {
    const { model_id: id } = model.data[WIDGET] as { model_id: string };
    const kernel = this.notebook?.sessionContext.session?.kernel;
    return !this.notebooks.link.places || !!kernel?.hasComm(id);
  }

  /** Update the saved text only when the state changes, or the notebook would never stay saved. */
  private keepSummary(key: string): void {
    const now = this.notebooks.link.get<JobRow | SweepTable>(key).value;
    if (!now) return;
    const state = "status" in now ? now.status.state : now.summary;
    const { data } = this.model!;
    const subject = data[MIME] as { state?: string };
    if (state !== subject.state) {
      const changed = { [MIME]: { ...subject, state }, "text/plain": now.summary };
      this.model!.setData({ data: { ...data, ...changed } });
    }
  }

  dispose(): void {
    this.stop?.();
    unmount(this.node);
    super.dispose();
  }
}
