import { URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";
import { Link, save } from "../link";
import type { Action, Message, Table } from "../protocol";

export interface Places {
  home: string;
  root: string;
  /** How a terminal of the server's runs `preempt`. */
  command: string;
}

const SILENCE = 10; // Seconds.
const AWAY = "The Jupyter server does not answer. Try again when it is back.";

export class ServerLink extends Link {
  readonly peer = "Jupyter server";
  /** Null while the server has never answered. It may lack the extension. */
  places: Places | null = null;
  /** Settles after the first try. */
  readonly tried: Promise<void>;
  private socket!: WebSocket;
  private failures = 0;
  private heard = 0;
  /** Counted, and not timed, since this page may have been asleep itself. */
  private silentChecks = 0;

  constructor(private settings: ServerConnection.ISettings) {
    super();
    this.tried = new Promise((settle) => this.connect(settle));
    setInterval(() => this.listen(), 1000);
  }

  /** A server that is frozen or cut off keeps its socket open, but stops sending its beats. */
  private listen(): void {
    if (this.places && ++this.silentChecks > SILENCE) {
      this.setLost(this.heard);
      this.dropCalls();
    }
  }

  private connect(settle: () => void): void {
    const { wsUrl, token, appendToken, WebSocket } = this.settings;
    const query = appendToken && token ? `?token=${encodeURIComponent(token)}` : "";
    this.socket = new WebSocket(URLExt.join(wsUrl, "preempt/api/stream") + query);
    this.socket.onmessage = (event: MessageEvent<string>) => {
      const message = JSON.parse(event.data) as Message;
      if (message.hello) {
        this.places = message.hello as Places;
        this.failures = 0;
        this.renew();
        settle();
      }
      this.receive(message);
      this.heard = this.now();
      this.silentChecks = 0;
    };
    this.socket.onclose = () => {
      this.setLost(this.now());
      this.dropCalls();
      settle();
      const longest = this.places ? 5000 : 60_000;
      setTimeout(() => this.connect(settle), Math.min(longest, 500 * 2 ** this.failures++));
    };
  }

  protected send(message: object): void {
    if (this.socket.readyState !== WebSocket.OPEN) {
      throw new Error(AWAY);
    }
    this.socket.send(JSON.stringify(message));
  }

  private url(job: string, ...rest: string[]): string {
    return URLExt.join(this.settings.baseUrl, "preempt/api/jobs", job, ...rest);
  }

  private async request(url: string, init: RequestInit): Promise<Response> {
    if (this.lostSince !== null) throw new Error(AWAY);
    const response = await ServerConnection.makeRequest(url, init, this.settings).catch(() => {
      throw new Error(AWAY);
    });
    if (!response.ok) throw await ServerConnection.ResponseError.create(response);
    return response;
  }

  async act(job: string, action: Action | "forward", given = {}): Promise<string[]> {
    const body = JSON.stringify(given);
    const response = await this.request(this.url(job, action), { method: "POST", body });
    return ((await response.json()) as { notes: string[] }).notes;
  }

  async read(job: string, name: string): Promise<Blob> {
    return (await this.request(this.url(job, "files", URLExt.encodeParts(name)), {})).blob();
  }

  download(job: string, name?: string): Promise<void> {
    return this.fetch(
      name ? this.url(job, "files", URLExt.encodeParts(name)) : this.url(job, "log"),
    );
  }

  downloadTable(job: string, which: Table): Promise<void> {
    return this.fetch(this.url(job, `${which}.csv`));
  }

  /** Download by a link, so that the browser streams the file to disk, whatever its size. */
  private fetch(url: string): Promise<void> {
    const xsrf = /\b_xsrf=([^;]*)/.exec(document.cookie);
    save(xsrf ? `${url}?_xsrf=${encodeURIComponent(xsrf[1])}` : url, "");
    return Promise.resolve();
  }
}
