import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { announceEndings } from "./endings";
import { Notebooks } from "./notebooks";
import { MIME, Output } from "./output";
import { ServerLink } from "./server";
import { Sidebar } from "./sidebar";

const SHOW = "preempt:show";

function activate(
  app: JupyterFrontEnd,
  rendermime: IRenderMimeRegistry,
  tracker: INotebookTracker,
  restorer: ILayoutRestorer | null,
  palette: ICommandPalette | null,
): void {
  const link = new ServerLink(app.serviceManager.serverSettings);
  const notebooks = new Notebooks(app, tracker, link);
  // Ahead of the widget's renderer. It is safe: the output gives it only an id, and text.
  rendermime.addFactory(
    { safe: true, mimeTypes: [MIME], createRenderer: () => new Output(notebooks) },
    -20,
  );
  const sidebar = new Sidebar(notebooks);
  app.shell.add(sidebar, "left", { rank: 250 });
  restorer?.add(sidebar, sidebar.id);
  const show = () => app.shell.activateById(sidebar.id);
  app.commands.addCommand(SHOW, { label: "Show Preempt Jobs", execute: show });
  palette?.addItem({ command: SHOW, category: "Jobs" });
  announceEndings(link, (job) => {
    sidebar.reveal(job);
    show();
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "jupyter-preempt:views",
  description: "The sidebar, cards and panels of jupyter-preempt.",
  autoStart: true,
  requires: [IRenderMimeRegistry, INotebookTracker],
  optional: [ILayoutRestorer, ICommandPalette],
  activate,
};

export default plugin;
