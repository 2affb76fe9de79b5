// Written by scripts/typescript-types. Change the Python types, and run that again.

// prettier-ignore
export type State = "queued" | "starting" | "running" | "recovering" | "succeeded" | "failed" | "cancelled" | "stopped";

// prettier-ignore
export type LogPosition = [number, number];

// prettier-ignore
export type LogLine = [number, number, string];

/** One run of the job on a worker. `reason` is why it ended, or None while it runs. */
export interface AttemptSummary {
  number: number;
  host: string | null;
  reason: string | null;
  first_step: number | null;
  last_step: number | null;
  seconds: number;
}

/** What comparing a resume with the attempt before it has found, and the same in words. */
export interface ResumeCheck {
  attempt: number;
  outcome: string;
  text: string;
}

/** What the scheduler says about the job. `reason` is set while it waits. */
export interface QueueStatus {
  id: string;
  reason: string | null;
  position: number | null;
  expected_start: number | null;
  time_left: number | null;
}

/** The step that the job has reached, and its total if that is known. */
export interface Progress {
  step: number;
  total: number | null;
}

/** The step and size of one checkpoint. */
export interface CheckpointSummary {
  step: number;
  bytes: number;
}

/** The newest checkpoint, and the newest one that would survive the loss of the worker. */
export interface CheckpointStatus {
  latest: CheckpointSummary | null;
  safe: CheckpointSummary | null;
  is_ahead: boolean;
}

/** What would be computed again if the worker and its disk were lost now. */
export interface WorkAtRisk {
  steps: number;
  seconds: number;
}

/** How the transfer of checkpoints from the worker is going. `rate` is bytes a second. */
export interface SyncStatus {
  bytes_in_flight: number;
  rate: number | null;
  at_risk: WorkAtRisk | null;
}

/** One answer of `preempt why`. With `past`, it is about an earlier restart. */
export interface Explanation {
  summary: string;
  evidence: Array<string>;
  fix: string;
  past: boolean;
}

/** The job's peak use of resources, and the options to ask for next time. */
export interface Usage {
  memory: number | null;
  cpus: number | null;
  gpu: number | null;
  gpu_memory: number | null;
  seconds: number;
  suggested: Record<string, string>;
}

/** Dollars spent, expected in all, lost to evictions, and saved against on-demand machines. */
export interface CostSummary {
  spent: number;
  projected: number | null;
  lost: number;
  saved: number | null;
}

/** The sweep that a job belongs to, and the job's swept values. */
export interface Membership {
  id: string;
  name: string;
  number: number;
  values: Record<string, unknown>;
}

/** The exception that has ended a job, and the user's own line that it came from. */
export interface Failure {
  place: string;
  line: string;
  error: string;
}

/** A cell that `preempt exec` has run in the job, after this step. */
export interface Steer {
  step: number;
  time: number;
  code: string;
}

/** Everything that is shown about a job. `stale_since` is set while its backend is silent. */
export interface JobStatus {
  id: string;
  name: string;
  state: State;
  message: string;
  failure: Failure | null;
  backend: string;
  profile: string;
  dir: string;
  created: number;
  attempts: Array<AttemptSummary>;
  resumes: Array<ResumeCheck>;
  resume: ResumeCheck | null;
  steered: Array<Steer>;
  stale_since: number | null;
  queue: QueueStatus | null;
  progress: Progress;
  checkpoint: CheckpointStatus;
  protection: string | null;
  unprotected: string | null;
  sync: SyncStatus;
  why: Array<Explanation>;
  usage: Usage;
  cost: CostSummary | null;
  fallbacks: Array<string>;
  sweep: Membership | null;
  notes: Array<string>;
  warnings: Array<string>;
}

/** One thing in which some jobs differ, with its text in each, or None where a job lacks it.

    For code, each text after the first is a patch against the first job's.
     */
export interface Difference {
  kind: string;
  name: string;
  texts: Array<string | null>;
}

/** A sweep member's status, with the last value of each metric (None if it is not finite). */
export interface MemberStatus {
  id: string;
  name: string;
  state: State;
  message: string;
  failure: Failure | null;
  backend: string;
  profile: string;
  dir: string;
  created: number;
  attempts: Array<AttemptSummary>;
  resumes: Array<ResumeCheck>;
  resume: ResumeCheck | null;
  steered: Array<Steer>;
  stale_since: number | null;
  queue: QueueStatus | null;
  progress: Progress;
  checkpoint: CheckpointStatus;
  protection: string | null;
  unprotected: string | null;
  sync: SyncStatus;
  why: Array<Explanation>;
  usage: Usage;
  cost: CostSummary | null;
  fallbacks: Array<string>;
  sweep: Membership | null;
  notes: Array<string>;
  warnings: Array<string>;
  numbers: Record<string, number | null>;
}

/** A job as the list and the card show it. `summary` is the text for a saved notebook. */
export interface JobRow {
  status: JobStatus;
  notebook: string;
  cell: string | null;
  evictions: number;
  crashes: number;
  metric: [string, number] | null;
  disk: number;
  ports: Array<number>;
  remaining: number | null;
  unsynced_since: number | null;
  summary: string;
}

/** The jobs that have changed or gone since the last update. With `whole`, all jobs. */
export interface JobListUpdate {
  whole: boolean;
  rows: Array<JobRow>;
  gone: Array<string>;
  unreadable: Array<string>;
}

/** A row of a sweep's table. `numbers` has each metric's last value, if that is finite. */
export interface SweepMember {
  id: string;
  name: string;
  state: State;
  message: string;
  progress: Progress;
  sweep: Membership;
  numbers: Record<string, number | null>;
}

/** A sweep's members, and the names of the metrics that they are compared by. */
export interface SweepTable {
  members: Array<SweepMember>;
  metrics: Array<string>;
  warnings: Array<string>;
  summary: string;
}

/** Consecutive lines of a log, and where to go on reading for earlier ones. */
export interface LogPage {
  lines: Array<LogLine>;
  earlier: LogPosition | null;
}

/** The new lines of a log. With `whole`, they replace those that were sent before. */
export interface LogUpdate {
  lines: Array<LogLine>;
  earlier: LogPosition | null;
  whole: boolean;
}

/** A rich output. Its forms are by MIME type, and any HTML among them is safe to show. */
export interface Output {
  key: number;
  forms: Record<string, string>;
}

/** The keys of a job's newest outputs, those that have changed, and how many came before. */
export interface OutputsUpdate {
  keys: Array<number>;
  changed: Array<Output>;
  earlier: number;
}

/** One metric, thinned out for drawing. `x` counts steps, or calls of `preempt.log`. */
export interface ChartSeries {
  name: string;
  x: Array<number>;
  y: Array<number | null>;
  over: "step" | "call";
}

export interface AttemptSpan {
  number: number;
  from: number | null;
  to: number | null;
  checkpoints: Array<[number | null, number]>;
}

/** A job's metrics, its use of resources, and the timeline of its attempts. */
export interface JobCharts {
  metrics: Array<ChartSeries>;
  usage: Array<ChartSeries>;
  timeline: Array<AttemptSpan>;
}

/** A file that a job has written. `picture` is its MIME type, if it can be shown. */
export interface JobFile {
  name: string;
  bytes: number;
  picture: string | null;
  version: string;
}

/** The first of the `count` files in the safe checkpoint, which is of `step`. */
export interface FileListing {
  step: number | null;
  files: Array<JobFile>;
  count: number;
}

/** A node's GPUs of one type. */
export interface FreeGpus {
  type: string | null;
  total: number;
  free: number;
}

/** The fields of `model.inventory.Node` that the front end reads. */
export interface FreeNode {
  up: boolean;
  cpus: number;
  cpus_free: number;
  gpus: Array<FreeGpus>;
}

/** The fields of `model.inventory.Partition` that the front end reads. */
export interface FreePartition {
  name: string;
  up: boolean;
  preemption: string | null;
  max_time: number | null;
  nodes: Array<FreeNode>;
}

/** What a cluster last said was free, when it was asked, and what went wrong then. */
export interface ClusterAnswer {
  asked: number;
  answered: number | null;
  partitions: Array<FreePartition>;
  trouble: string;
}

/** The answer of one profile's cluster, and the names of all profiles. */
export interface FreeNodes {
  asked: number;
  answered: number | null;
  partitions: Array<FreePartition>;
  trouble: string;
  profile: string;
  profiles: Array<string>;
}

/** A topic's new value, or the error in reading it. With `gone`, its job has been removed. */
export interface News {
  key: string;
  value?: unknown;
  error?: string;
  gone?: boolean;
}

/** The sender's time. The rest comes only from a server. */
export interface Hello {
  now: number;
  home?: string;
  root?: string;
  command?: string;
}

/** One message: a greeting, news of topics, or the value or error that answers a call. */
export interface Message {
  hello?: Hello;
  news?: Array<News>;
  call?: string;
  value?: unknown;
  error?: string;
}

/** What a cell's output shows: a job, a sweep, a port or a comparison. With no job, the panel. */
export interface Subject {
  job: string | null;
  home?: string;
  sweep?: boolean;
  port?: number;
  others?: Array<string>;
  notebook?: string;
}
