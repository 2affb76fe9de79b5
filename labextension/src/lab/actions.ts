import type { JupyterFrontEnd } from "@jupyterlab/application";
import { URLExt } from "@jupyterlab/coreutils";
import type { HostActions } from "../host";
import type { ServerLink } from "./server";

export function hostActions(app: JupyterFrontEnd, link: ServerLink): HostActions {
  const { terminals, serverSettings } = app.serviceManager;
  return {
    async shell(job) {
      if (!terminals.isAvailable() || !link.places) {
        throw new Error(
          `This server has no terminals. Run \`preempt shell ${job}\` in one of your own.`,
        );
      }
      const terminal = await terminals.startNew();
      // It is typed into a shell, and a saved notebook may say anything is a job's id.
      const line = `${link.places.command} shell ${job.replace(/\W/g, "")}\r`;
      terminal.send({ type: "stdin", content: [line] });
      await app.commands.execute("terminal:open", { name: terminal.name });
    },
    async forward(job, port, command) {
      await link.act(job, "forward", { port, command });
    },
    address: (job, port) =>
      URLExt.join(serverSettings.baseUrl, "preempt/forward", job.replace(/\W/g, ""), `${port}/`),
  };
}
