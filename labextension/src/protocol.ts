/** The types of what Python sends, which are generated, and those that only the front end has. */
import type {
  FileListing,
  JobCharts,
  JobListUpdate,
  JobRow,
  JobStatus,
  LogPage,
  Output,
  SweepTable,
} from "./messages";

export type * from "./messages";

/** All jobs, as put together from the updates. */
export type Jobs = Pick<JobListUpdate, "rows" | "unreadable">;

/** A job's newest rich outputs, and how many came before those. */
export interface Outputs {
  outputs: Output[];
  earlier: number;
}

/** What is known of each kind of topic, once its news has been merged. */
export interface Topics {
  jobs: Jobs;
  job: JobRow;
  sweep: SweepTable;
  log: LogPage;
  tail: LogPage;
  outputs: Outputs;
  charts: JobCharts;
  files: FileListing;
}

export type Action = "cancel" | "resume" | "evict" | "remove";
export type Table = "metrics" | "usage";

export function hasEnded(job: Pick<JobStatus, "state">): boolean {
  return ["succeeded", "failed", "cancelled", "stopped"].includes(job.state);
}
