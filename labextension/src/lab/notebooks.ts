/** What the views do with JupyterLab's notebooks. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { type INotebookTracker, NotebookActions, NotebookPanel } from "@jupyterlab/notebook";
import type { Host } from "../host";
import type { JobRow } from "../protocol";
import type { ServerLink } from "./server";
import { hostActions } from "./actions";

export class Notebooks {
  constructor(
    private app: JupyterFrontEnd,
    readonly tracker: INotebookTracker,
    readonly link: ServerLink,
  ) {}

  hostFor(panel: NotebookPanel | null): Host {
    return {
      link: this.link,
      notebook: panel ? this.prefix + panel.context.localPath : "",
      pull: panel ? (job) => pull(panel, job) : undefined,
      actions: hostActions(this.app, this.link),
      goToCell: (row) => (row.notebook && row.cell ? () => this.goToCell(row) : null),
    };
  }

  private get prefix(): string {
    return `${this.link.places?.root ?? ""}/`.replace(/^\/+/, "/");
  }

  private async goToCell({ notebook, cell }: JobRow): Promise<void> {
    const indexIn = (panel: NotebookPanel) =>
      panel.content.widgets.findIndex((widget) => widget.model.id === cell);
    const recorded = notebook.startsWith(this.prefix)
      ? notebook.slice(this.prefix.length)
      : notebook;
    const holders = this.tracker.filter((panel) => indexIn(panel) >= 0);
    // It may have been renamed since, or copied.
    const open = holders.find((panel) => panel.context.path === recorded) ?? holders[0];
    const path = open?.context.path ?? recorded;
    await this.app.serviceManager.contents.get(path, { content: false }).catch(() => {
      throw new Error(`Cannot open ${notebook}. It has been moved, or is outside this server.`);
    });
    // Notebook 7 has one notebook to a page, and would open this one again in another.
    const panel: unknown = open ?? (await this.app.commands.execute("docmanager:open", { path }));
    if (!(panel instanceof NotebookPanel)) return;
    this.app.shell.activateById(panel.id);
    await panel.context.ready;
    const index = indexIn(panel);
    if (index < 0) throw new Error(`The cell is no longer in ${path}.`);
    panel.content.activeCellIndex = index;
    await panel.content.scrollToItem(index, "start");
  }
}

/** Pull a job's results in a new cell, so that the notebook shows where its variables came from. */
async function pull(panel: NotebookPanel, job: string): Promise<string[]> {
  const { content, sessionContext } = panel;
  const kernel = sessionContext.session?.kernel;
  if (!kernel) throw new Error("This notebook has no kernel. Start one, then pull.");
  const code = "get_ipython().extension_manager.load_extension('jupyter_preempt')";
  kernel.requestExecute({ code, silent: true });
  NotebookActions.insertBelow(content);
  NotebookActions.changeCellType(content, "code");
  content.activeCell!.model.sharedModel.setSource(`%preempt pull ${job}`);
  if (!(await NotebookActions.run(content, sessionContext))) {
    throw new Error("The pull has failed. Its cell says why.");
  }
  return [];
}
