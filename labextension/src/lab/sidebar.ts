import { LabIcon } from "@jupyterlab/ui-components";
import { Widget } from "@lumino/widgets";
import { mount, unmount } from "../mount";
import type { Notebooks } from "./notebooks";

export const icon = new LabIcon({
  name: "jupyter-preempt:jobs",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161" d="M12 3a9 9 0 1 0 9 9h-2a7 7 0 1 1-2.05-4.95L14.5 9.5H21V3
      l-2.64 2.64A8.97 8.97 0 0 0 12 3zM10 8.5v7l5.5-3.5z"/></svg>`,
});

const CHOSEN = "jupyter-preempt:chosen";

/** The sidebar with the list of jobs. It follows no topic while it is hidden. */
export class Sidebar extends Widget {
  constructor(private notebooks: Notebooks) {
    super();
    this.id = "preempt-sidebar";
    this.title.icon = icon;
    this.title.caption = "Preempt jobs";
    this.node.setAttribute("role", "region");
    this.node.setAttribute("aria-label", "Preempt jobs");
    notebooks.tracker.currentChanged.connect(() => this.update());
    void notebooks.link.tried.then(() => this.update());
  }

  /** Open a job, or with none, the list. */
  choose(job?: string): void {
    if (job) sessionStorage.setItem(CHOSEN, job);
    else sessionStorage.removeItem(CHOSEN);
    this.update();
  }

  /** Like `choose`, whichever tab is open. */
  reveal(job?: string): void {
    unmount(this.node);
    this.choose(job);
  }

  protected onUpdateRequest(): void {
    const { notebooks, node } = this;
    const memory = {
      get: () => sessionStorage.getItem(CHOSEN) ?? undefined,
      set: (job?: string) => this.choose(job),
    };
    const host = { ...notebooks.hostFor(notebooks.tracker.currentWidget), memory };
    if (this.isVisible) mount(node, host, { job: null });
    else unmount(node);
  }

  protected onAfterAttach(): void {
    this.update();
  }

  protected onAfterShow(): void {
    this.update();
  }

  protected onAfterHide(): void {
    this.update();
  }
}
