/** The types of what Python sends, which are generated, and those that only the front end has. */
import type {
  FileListing,
  JobCharts,
  JobListUpdate,
  JobRow,
  JobStatus,
  LogPage,
  SweepTable,
} from "./messages";

export type * from "./messages";

/** All jobs, as put together from the updates. */
export type Jobs = Pick<JobListUpdate, "rows" | "unreadable">;

/** What is known of each kind of topic, once its news has been merged. */
export interface Topics {
  jobs: Jobs;
  job: JobRow;
  sweep: SweepTable;
  log: LogPage;
  tail: LogPage;
  charts: JobCharts;
  files: FileListing;
}

export type Action = "cancel" | "resume" | "evict";
export type Table = "metrics" | "usage";

export function hasEnded(job: Pick<JobStatus, "state">): boolean {
  return ["succeeded", "failed", "cancelled", "stopped"].includes(job.state);
}
