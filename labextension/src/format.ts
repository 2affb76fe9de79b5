import type { JobRow, JobStatus } from "./protocol";

export function size(bytes: number): string {
  const units = ["B", "KB", "MB", "GB", "TB"];
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${units[power]}`;
}

export function duration(seconds: number): string {
  let left = Math.max(0, Math.round(seconds));
  const parts: string[] = [];
  for (const [unit, length] of Object.entries({ d: 86400, h: 3600, m: 60, s: 1 })) {
    const count = Math.floor(left / length);
    left %= length;
    if (count || parts.length) parts.push(count ? `${count}${unit}` : "");
  }
  return parts.slice(0, 2).join(" ").trim() || "0s";
}

export function count(number: number, noun: string): string {
  return `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
}

export function number(value: number): string {
  const magnitude = Math.abs(value);
  if (value && (magnitude < 1e-3 || magnitude >= 1e6)) return value.toExponential(2);
  return String(Number(value.toPrecision(4)));
}

/** Labels for an axis, with as many digits as it takes to tell them apart. */
export function labels(values: number[], show: (value: number) => string): string[] {
  let texts = values.map(show);
  for (let digits = 5; new Set(texts).size < texts.length && digits <= 10; digits++) {
    texts = values.map((value) => String(Number(value.toPrecision(digits))));
  }
  return texts;
}

export function clock(time: number): string {
  return new Date(time * 1000).toLocaleTimeString([], { timeStyle: "medium" });
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

export function endText(job: JobStatus): string {
  return `Job ${job.name} ${job.state === "cancelled" ? "was" : "has"} ${job.state}.`;
}

/** Count jobs by state, as in "2 running, 1 succeeded". */
export function stateCounts(jobs: Pick<JobStatus, "state">[]): string {
  const states = [...new Set(jobs.map((job) => job.state))];
  return states
    .map((state) => `${jobs.filter((job) => job.state === state).length} ${state}`)
    .join(", ");
}

/** Say how far the job is, and how far it has to go. */
export function progressFacts(
  { status, remaining, evictions, crashes }: JobRow,
  now: number,
): string[] {
  const { step, total } = status.progress;
  const { position, expected_start: start } = status.queue ?? {};
  const of = total ? ` of ${total.toLocaleString()}` : "";
  const isInTrouble = ["failed", "stopped"].includes(status.state);
  return [
    step || total ? `step ${step.toLocaleString()}${of}` : "",
    remaining === null ? "" : `about ${duration(remaining)} left`,
    position ? `number ${position} in line` : "",
    status.queue?.reason && start && start > now ? `starts in about ${duration(start - now)}` : "",
    evictions ? count(evictions, "eviction") + (isInTrouble ? "" : " survived") : "",
    crashes ? `crashed ${crashes === 1 ? "once" : `${crashes} times`}` : "",
  ].filter(Boolean);
}
