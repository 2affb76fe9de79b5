import { Notification } from "@jupyterlab/apputils";
import { endText } from "../format";
import { hasEnded, type Jobs, type State } from "../protocol";
import type { ServerLink } from "./server";

const KINDS: Partial<Record<State, Notification.TypeOptions>> = {
  succeeded: "success",
  failed: "error",
  stopped: "warning",
};

/** Show a notification for each job that ends, or that ended while the page was closed. */
export function announceEndings(link: ServerLink, showJobs: () => void): void {
  let seen: { active: string[]; until: number } | undefined;
  link.watch("jobs", () => {
    const rows = link.get<Jobs>("jobs").value?.rows;
    if (!rows || !link.places) return;
    const key = `jupyter-preempt:${link.places.home}`;
    seen ??= (JSON.parse(localStorage.getItem(key) ?? "null") as typeof seen) ?? {
      active: [],
      until: link.now(),
    };
    const { active, until } = seen;
    const jobs = rows.map((row) => row.status);
    // A member's success is no news while its sweep goes on.
    const sweeps = new Set(jobs.map((job) => !hasEnded(job) && job.sweep?.id));
    const ended = jobs
      .filter((job) => hasEnded(job) && (active.includes(job.id) || job.created > until))
      .filter((job) => !(job.state === "succeeded" && job.sweep && sweeps.has(job.sweep.id)));
    const options = { actions: [{ label: "Show jobs", callback: showJobs }], autoClose: 8000 };
    for (const job of ended.length > 3 ? [] : ended) {
      Notification.emit(endText(job), KINDS[job.state] ?? "info", options);
    }
    if (ended.length > 3) {
      const failed = ended.filter((job) => job.state === "failed").length;
      Notification.info(`${ended.length} jobs have ended, and ${failed} of them failed.`, options);
    }
    seen = {
      active: jobs.filter((job) => !hasEnded(job)).map((job) => job.id),
      until: Math.max(until, jobs[0]?.created ?? 0),
    };
    localStorage.setItem(key, JSON.stringify(seen));
  });
}
