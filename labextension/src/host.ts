/** What the components need of the place that shows them, and the hooks that reach it. */
import { createContext } from "preact";
import { useContext, useEffect, useReducer, useState } from "preact/hooks";
import { messageOf } from "./format";
import type { Known, Link } from "./link";
import type { JobRow, Topics } from "./protocol";

/** What only a Jupyter server can do for a job: open a shell on its worker, or forward a port. */
export interface HostActions {
  shell: (job: string) => Promise<void>;
  forward: (job: string, port: number, command: string) => Promise<void>;
  address: (job: string, port: number) => string;
}

export interface Ranking {
  sweep: string;
  metric: string;
  highest: boolean;
}

export interface Host {
  link: Link;
  /** The path of "this notebook" as job records have it, or "". */
  notebook: string;
  /** `isFinal` is false for a checkpoint. With `ranking`, the job is the best of its sweep. */
  pull?: (job: string, isFinal: boolean, ranking?: Ranking) => Promise<string[]>;
  /** Run the job's cell as it is now, from the job's checkpoint. */
  goOn?: (row: JobRow) => Promise<void>;
  /** Keeps the job that the list has open, while the view is hidden and across reloads. */
  memory?: { get: () => string | undefined; set: (job?: string) => void };
  actions?: HostActions;
  /** A function that scrolls to the job's cell, or null if that cannot be reached from here. */
  goToCell: (row: JobRow) => (() => Promise<void>) | null;
}

export const HostContext = createContext(null as unknown as Host);
export const useHost = (): Host => useContext(HostContext);

function useRedraw(): () => void {
  return useReducer<number, void>((turn) => turn + 1, 0)[1];
}

export function useTopic<K extends keyof Topics>(
  kind: K,
  job?: string,
  on = true,
): Known<Topics[K]> {
  const { link } = useHost();
  const key = job ? `${kind}/${job}` : kind;
  const redraw = useRedraw();
  useEffect(() => {
    if (!on) return;
    redraw(); // News may have come since the first drawing.
    return link.watch(key, redraw);
  }, [link, key, on]);
  return link.get(key);
}

/** Follow one kind of topic for each of several jobs. */
export function useTopics<K extends keyof Topics>(kind: K, jobs: string[]): Known<Topics[K]>[] {
  const { link } = useHost();
  const keys = jobs.map((job) => `${kind}/${job}`);
  const redraw = useRedraw();
  useEffect(() => {
    const stops = keys.map((key) => link.watch(key, redraw));
    return () => stops.forEach((stop) => stop());
  }, [link, [...keys].sort().join()]);
  return keys.map((key) => link.get(key));
}

/** The time, in a component that is drawn again as it passes. */
export function useNow(every = 1): number {
  const redraw = useRedraw();
  useEffect(() => {
    const timer = setInterval(redraw, every * 1000);
    return () => clearInterval(timer);
  }, [every]);
  return useHost().link.now();
}

export interface Task {
  busy: string;
  said: string;
  failed: boolean;
  run: (busy: string, work: () => Promise<string[] | void>) => void;
}

/** Runs an action that the user has asked for, and holds its notes or its error. */
export function useTask(): Task {
  const [state, set] = useState({ busy: "", said: "", failed: false });
  const { link } = useHost();
  // An error from while the other end was away says nothing once it is back.
  useEffect(
    () =>
      link.onReturn(() => set((now) => (now.failed ? { ...now, said: "", failed: false } : now))),
    [link],
  );
  const run: Task["run"] = (busy, work) => {
    set({ busy, said: "", failed: false });
    work().then(
      (notes) => set({ busy: "", said: (notes ?? []).join("\n"), failed: false }),
      (error) => set({ busy: "", said: messageOf(error), failed: true }),
    );
  };
  return { ...state, run };
}
