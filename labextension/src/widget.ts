/** The card and the panel as widgets, which hear from their kernel. */
import type { AnyModel, RenderProps } from "@anywidget/types";
import { endText } from "./format";
import type { Host } from "./host";
import { Link, save } from "./link";
import { mount, unmount } from "./mount";
import type { Action, Message, News, JobRow, Subject, Table } from "./protocol";
import { hasEnded } from "./protocol";

interface Traits {
  subject: Subject & { notebook: string };
  first: News[];
}

const RENEWAL = 15;

class KernelLink extends Link {
  readonly peer = "kernel";
  private heard = this.now();
  private asked = 0;
  private timer = setInterval(() => this.beat(), RENEWAL * 1000);
  private hear = (message: Message, buffers: DataView[]): void => {
    this.receive(message, buffers);
    this.heard = this.now();
    this.asked = 0;
  };

  constructor(private model: AnyModel<Traits>) {
    super();
    this.receive({ news: model.get("first") });
    model.on("msg:custom", this.hear);
  }

  close(): void {
    clearInterval(this.timer);
    this.model.off("msg:custom", this.hear);
  }

  private beat(): void {
    if (this.asked++) this.setLost(this.heard);
    this.renew([]);
  }

  protected send(message: object): void {
    this.model.send(message);
  }

  async act(job: string, action: Action): Promise<string[]> {
    return (await this.ask<{ notes: string[] }>("act", { job, do: action })).value.notes;
  }

  async read(job: string, name?: string): Promise<Blob> {
    return new Blob((await this.ask("file", { job, name })).buffers as BlobPart[]);
  }

  async download(job: string, name?: string): Promise<void> {
    saveBlob(await this.read(job, name), name?.split("/").pop() ?? `${job}.log`);
  }

  async downloadTable(job: string, which: Table): Promise<void> {
    const { buffers } = await this.ask("table", { job, which });
    saveBlob(new Blob(buffers as BlobPart[]), `${job}-${which}.csv`);
  }
}

function saveBlob(blob: Blob, name: string): void {
  const url = URL.createObjectURL(blob);
  save(url, name);
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/** Announce a job's end outside JupyterLab, if the page may show the browser's notifications. */
function announceEnd(link: Link, job: string): () => void {
  let active = false;
  return link.watch(`job/${job}`, () => {
    const status = link.get<JobRow>(`job/${job}`).value?.status;
    if (!status) return;
    if (active && hasEnded(status) && window.Notification?.permission === "granted") {
      new Notification(endText(status), { tag: job });
    }
    active = !hasEnded(status);
  });
}

function render({ model, el }: RenderProps<Traits>): () => void {
  const link = new KernelLink(model);
  const { job, sweep, others, notebook } = model.get("subject");
  const host: Host = {
    link,
    notebook,
    pull: async (job) => (await link.ask<{ notes: string[] }>("pull", { job })).value.notes,
    goToCell: ({ status }) => {
      const card = document.querySelector(`.preempt-card[data-job="${CSS.escape(status.id)}"]`);
      return card && (() => Promise.resolve(card.scrollIntoView({ block: "center" })));
    },
  };
  el.classList.add("preempt-output");
  mount(el, host, { job, sweep, others });
  const stop = job && !sweep && !others ? announceEnd(link, job) : null;
  return () => {
    stop?.();
    unmount(el);
    link.close();
  };
}

export default { render };
