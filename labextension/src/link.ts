/** A page's end of the connection to a server or a kernel. Views of one topic share it. */
import { merge } from "./merge";
import type { Action, Message, Table } from "./protocol";

export interface Known<T> {
  value?: T;
  error?: string;
  gone?: boolean;
}

export interface Reply<T> {
  value: T;
  buffers: DataView[];
}

type Listener = () => void;

export abstract class Link {
  /** When the connection was lost, or null while it is up. */
  lostSince: number | null = null;
  private skew = 0;
  private known = new Map<string, Known<unknown>>();
  private listeners = new Map<string, Set<Listener>>();
  private calls = new Map<string, (message: Message, buffers: DataView[]) => void>();
  private returnListeners = new Set<Listener>();
  private afresh = new Set<string>();
  private due = false;

  /** What messages call the other end: the server or the kernel. */
  abstract readonly peer: string;
  protected abstract send(message: object): void;
  abstract act(job: string, action: Action): Promise<string[]>;
  abstract read(job: string, name: string): Promise<Blob>;
  /** Download one of the job's files, or its log if no name is given. */
  abstract download(job: string, name?: string): Promise<void>;
  /** Download the metrics or the usage of a job or a sweep, as CSV. */
  abstract downloadTable(job: string, which: Table): Promise<void>;

  /** The time in seconds, by the other end's clock. */
  now(): number {
    return Date.now() / 1000 + this.skew;
  }

  get<T>(key: string): Known<T> {
    return (this.known.get(key) ?? {}) as Known<T>;
  }

  watch(key: string, listener: Listener): () => void {
    const listeners = this.listeners.get(key) ?? new Set();
    if (!listeners.size) this.renew([key]);
    this.listeners.set(key, listeners.add(listener));
    return () => {
      listeners.delete(listener);
      if (!listeners.size) {
        this.listeners.delete(key);
        this.renew([]);
      }
    };
  }

  /** Call this whenever the other end answers again. Returns a function that ends that. */
  onReturn(listener: Listener): () => void {
    this.returnListeners.add(listener);
    return () => void this.returnListeners.delete(listener);
  }

  ask<T>(what: string, given: object): Promise<Reply<T>> {
    const call = Math.random().toString(36).slice(2);
    return new Promise((resolve, reject) => {
      this.send({ call, ask: what, with: given });
      this.calls.set(call, ({ value, error }, buffers) =>
        error === undefined ? resolve({ value: value as T, buffers }) : reject(new Error(error)),
      );
    });
  }

  /** Say which topics are followed. Those given, or else all, are told from their beginning. */
  protected renew(afresh: Iterable<string> = this.listeners.keys()): void {
    for (const key of afresh) this.afresh.add(key);
    if (this.due) return;
    this.due = true;
    queueMicrotask(() => {
      const message = { follow: [...this.listeners.keys()], afresh: [...this.afresh] };
      this.due = false;
      this.afresh.clear();
      try {
        this.send(message);
      } catch {
        // The topics are sent again once the connection is back.
      }
    });
  }

  protected receive(message: Message, buffers: DataView[] = []): void {
    if (message.hello) this.skew = message.hello.now - Date.now() / 1000;
    this.setLost(null);
    if (message.call) {
      this.calls.get(message.call)?.(message, buffers);
      this.calls.delete(message.call);
    }
    for (const { key, value, error, gone } of message.news ?? []) {
      const before = gone ? undefined : this.get(key).value;
      this.known.set(key, { value: error ? before : merge(key, before, value), error, gone });
      this.listeners.get(key)?.forEach((listener) => listener());
    }
  }

  protected dropCalls(): void {
    const error = `The ${this.peer} does not answer. Try again when it is back.`;
    this.calls.forEach((settle) => settle({ error }, []));
    this.calls.clear();
  }

  protected setLost(since: number | null): void {
    if ((since === null) === (this.lostSince === null)) return;
    this.lostSince = since;
    if (since === null) this.returnListeners.forEach((listener) => listener());
    this.listeners.forEach((listeners) => listeners.forEach((listener) => listener()));
  }
}

export function save(url: string, name: string): void {
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
}
