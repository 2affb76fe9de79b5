import { Notification } from "@jupyterlab/apputils";
import { endText, stateCounts } from "../format";
import { hasEnded, type Jobs, type JobStatus, type State } from "../protocol";
import type { ServerLink } from "./server";

const KINDS: Partial<Record<State, Notification.TypeOptions>> = {
  succeeded: "success",
  failed: "error",
  stopped: "warning",
};

interface Ending {
  text: string;
  kind: Notification.TypeOptions;
  job?: string;
}

/** One notice for each job, and one for a sweep once its last member has ended. */
function noticesOf(ended: JobStatus[], all: JobStatus[]): Ending[] {
  const notices = new Map<string, Ending>();
  for (const job of ended) {
    const members = all.filter((other) => job.sweep && other.sweep?.id === job.sweep.id);
    if (!job.sweep) {
      notices.set(job.id, { text: endText(job), kind: KINDS[job.state] ?? "info", job: job.id });
    } else if (members.every(hasEnded)) {
      const worst =
        members.find(({ state }) => state === "failed") ??
        members.find(({ state }) => state !== "succeeded") ??
        job;
      const text = `Sweep ${job.sweep.name} has ended: ${stateCounts(members)}.`;
      notices.set(job.sweep.id, { text, kind: KINDS[worst.state] ?? "info", job: worst.id });
    }
  }
  return [...notices.values()];
}

/** It changes also when a job is resumed, and ends again, between two looks. */
function markOf(job: JobStatus): string {
  return `${job.state} ${job.attempts.length}`;
}

/** Show a notification for each job that ends, or that ended while the page was closed. */
export function announceEndings(link: ServerLink, show: (job?: string) => void): void {
  let seen: { unfinished: Record<string, string>; until: number } | undefined;
  link.watch("jobs", () => {
    const rows = link.get<Jobs>("jobs").value?.rows;
    if (!rows || !link.places) return;
    const key = `jupyter-preempt:endings:${link.places.home}`;
    seen ??= (JSON.parse(localStorage.getItem(key) ?? "null") as typeof seen) ?? {
      unfinished: {},
      until: link.now(),
    };
    const { unfinished, until } = seen;
    const jobs = rows.map((row) => row.status);
    const isNews = (job: JobStatus) =>
      job.id in unfinished ? unfinished[job.id] !== markOf(job) : job.created > until;
    const ended = jobs.filter((job) => hasEnded(job) && isNews(job));
    const notices = noticesOf(ended, jobs);
    const failed = notices.filter(({ kind }) => kind === "error").length;
    const summary: Ending = {
      text: `${notices.length} jobs have ended, and ${failed} of them failed.`,
      kind: "info",
    };
    for (const { text, kind, job } of notices.length > 3 ? [summary] : notices) {
      const actions = [{ label: "Show jobs", callback: () => show(job) }];
      Notification.emit(text, kind, { actions, autoClose: 8000 });
    }
    seen = {
      unfinished: Object.fromEntries(
        jobs.filter((job) => job.state !== "succeeded").map((job) => [job.id, markOf(job)]),
      ),
      until: Math.max(until, jobs[0]?.created ?? 0),
    };
    localStorage.setItem(key, JSON.stringify(seen));
  });
}
