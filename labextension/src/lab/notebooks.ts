/** What the views do with JupyterLab's notebooks. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { type INotebookTracker, NotebookActions, NotebookPanel } from "@jupyterlab/notebook";
import type { Host, Ranking } from "../host";
import type { JobRow } from "../protocol";
import type { ServerLink } from "./server";
import { hostActions } from "./actions";
import { MIME } from "./output";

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
      pull: panel ? (...given) => this.pull(panel, ...given) : undefined,
      goOn: (row) => this.goOn(row, panel),
      actions: hostActions(this.app, this.link),
      goToCell: (row) =>
        row.notebook && row.cell ? async () => void (await this.goToCell(row)) : null,
    };
  }

  private get prefix(): string {
    return `${this.link.places?.root ?? ""}/`.replace(/^\/+/, "/");
  }

  /** Open the notebook that submitted a job. Copies of a notebook have the same ids for cells. */
  private async notebookOf({ notebook, status }: JobRow): Promise<NotebookPanel | undefined> {
    const path = notebook.startsWith(this.prefix) ? notebook.slice(this.prefix.length) : notebook;
    // Notebook 7 has one notebook to a page, and would open this one again in another.
    const open = this.tracker.find((panel) => panel.context.path === path);
    if (open) return open;
    try {
      await this.app.serviceManager.contents.get(path, { content: false });
    } catch {
      const renamed = this.tracker.find((panel) => cardIndex(panel, status.id) >= 0);
      if (renamed) return renamed;
      throw new Error(`Cannot open ${notebook}. It has been moved, or is outside this server.`);
    }
    const panel: unknown = await this.app.commands.execute("docmanager:open", { path });
    return panel instanceof NotebookPanel ? panel : undefined;
  }

  private async goToCell(row: JobRow, within?: NotebookPanel): Promise<NotebookPanel | undefined> {
    const panel = within ?? (await this.notebookOf(row));
    if (!panel) return;
    this.app.shell.activateById(panel.id);
    await panel.context.ready;
    await panel.revealed;
    const index = panel.content.widgets.findIndex((widget) => widget.model.id === row.cell);
    if (index < 0) throw new Error(`The cell is no longer in ${panel.context.path}.`);
    panel.content.activeCellIndex = index;
    panel.content.deselectAll();
    // A notebook that has just been opened only estimates the heights of its cells, and goes on
    // laying them out for a while.
    for (let tries = 0, steady = 0; tries < 50 && steady < 5; tries++) {
      steady = isInView(panel, index) ? steady + 1 : 0;
      if (!steady) {
        void panel.content.scrollToItem(index, "start").catch(() => undefined);
        panel.content.widgets[index].node.scrollIntoView({ block: "start" });
      }
      await new Promise((resolve) => setTimeout(resolve, 200));
    }
    return panel;
  }

  private async goOn(row: JobRow, here: NotebookPanel | null): Promise<void> {
    const hasTheCard = here && cardIndex(here, row.status.id) >= 0;
    const panel = await this.goToCell(row, hasTheCard ? here : undefined);
    if (!panel) return;
    await panel.sessionContext.ready;
    if (!panel.content.activeCell?.model.sharedModel.getSource().includes("%%preempt_submit")) {
      throw new Error(`The cell has no %%preempt_submit. Submit it with --from ${row.status.id}.`);
    }
    const given = [row.cell, row.status.id].map((text) => JSON.stringify(text)).join(", ");
    prepare(
      panel,
      `__import__("importlib").import_module("jupyter_preempt.magics").go_on_from(${given})`,
    );
    await NotebookActions.run(panel.content, panel.sessionContext);
  }

  /**
   * Pull in a new cell, so that the notebook shows where its variables came from. The cell names the
   * job and waits for it, so that Run All gives the result of the job that it has just submitted.
   */
  private async pull(
    panel: NotebookPanel,
    job: string,
    isFinal: boolean,
    ranking?: Ranking,
  ): Promise<string[]> {
    const { content, sessionContext } = panel;
    const subject = ranking?.sweep ?? job;
    const { value: word } = await this.link.ask<string>("word", { jobs: [subject] });
    const choice = ranking
      ? ` --${ranking.highest ? "highest" : "lowest"}=${quoted(ranking.metric)}`
      : "";
    prepare(panel);
    const card = cardIndex(panel, subject);
    if (card >= 0) content.activeCellIndex = card;
    NotebookActions.insertBelow(content);
    NotebookActions.changeCellType(content, "code");
    content.activeCell!.model.sharedModel.setSource(
      `%preempt pull ${word}${choice}${isFinal ? " --wait" : ""}`,
    );
    if (!(await NotebookActions.run(content, sessionContext))) {
      throw new Error("The pull has failed. Its cell says why.");
    }
    return [];
  }
}

/** Load the extension in the notebook's kernel, and run `code` there unseen. */
function prepare(panel: NotebookPanel, code = ""): void {
  const kernel = panel.sessionContext.session?.kernel;
  if (!kernel) throw new Error("This notebook has no kernel. Start one, then try again.");
  const load = "get_ipython().extension_manager.load_extension('jupyter_preempt')";
  kernel.requestExecute({ code: `${load}\n${code}`, silent: true });
}

/** The place of the cell that has the card of a job or a sweep, or -1. */
function cardIndex(panel: NotebookPanel, id: string): number {
  return panel.content.widgets.findIndex(({ model }) => {
    const cell = model.sharedModel as { outputs?: { data?: Record<string, { job?: string }> }[] };
    return cell.outputs?.some(({ data }) => data?.[MIME]?.job === id);
  });
}

function isInView(panel: NotebookPanel, index: number): boolean {
  const cell = panel.content.widgets[index].node.getBoundingClientRect();
  const view = panel.content.node.getBoundingClientRect();
  return cell.height > 0 && cell.bottom > view.top + 20 && cell.top < view.bottom - 20;
}

/** A worker chooses the names of metrics, so one must stay a single word on a magic's line. */
function quoted(text: string): string {
  if (/^[\w./@-]+$/.test(text)) return text;
  return `'${text
    .replace(/[\r\n]/g, " ")
    .replace(/'/g, `'"'"'`)
    .replace(/[{}]/g, "$&$&")}'`;
}
