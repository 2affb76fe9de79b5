import { useEffect, useState } from "preact/hooks";
import { duration, messageOf } from "../format";
import { useHost, useNow } from "../host";
import type { FreeNodes, FreePartition } from "../protocol";
import { Notice } from "./Notice";

function shares({ nodes }: FreePartition): Map<string, [free: number, total: number]> {
  const found = new Map<string, [number, number]>();
  const add = (what: string, free: number, total: number) => {
    const [before, all] = found.get(what) ?? [0, 0];
    found.set(what, [before + free, all + total]);
  };
  for (const node of nodes) {
    add("Idle nodes", Number(node.up && node.cpus_free === node.cpus), 1);
    add("Free CPUs", node.cpus_free, node.cpus);
    node.gpus.forEach(({ type, free, total }) => add(`Free ${type ?? "GPU"}s`, free, total));
  }
  return found;
}

export function Nodes() {
  const { link, notebook } = useHost();
  const [profile, choose] = useState<string | null>(null);
  const [found, set] = useState<FreeNodes>();
  const [error, setError] = useState("");
  const now = useNow();
  useEffect(() => {
    let wanted = true;
    const look = () => {
      link.ask<FreeNodes>("nodes", { profile, notebook }).then(
        ({ value }) => wanted && (set(value), setError("")),
        (error) => wanted && setError(messageOf(error)),
      );
    };
    const timer = setInterval(() => document.hidden || look(), 10_000);
    look();
    return () => {
      wanted = false;
      clearInterval(timer);
    };
  }, [profile, notebook]);

  const trouble = error || found?.trouble;
  return (
    <div class="preempt-nodes">
      {found && (
        <div class="preempt-tools">
          <select
            aria-label="Profile"
            value={profile ?? found.profile}
            onChange={(event) => choose(event.currentTarget.value)}
          >
            {found.profiles.map((name) => (
              <option>{name}</option>
            ))}
          </select>
          {found.answered && (
            <span class="preempt-dim">
              {found.profile}, {duration(now - found.answered)} ago
            </span>
          )}
        </div>
      )}
      {trouble ? <Notice kind="warn">{trouble}</Notice> : !found && <p>Asking…</p>}
      <div class="preempt-grid">
        {found?.partitions.map((partition) => (
          <div key={partition.name}>
            <div class="preempt-title">
              <b>{partition.name}</b>
              <span class="preempt-dim">
                {[
                  !partition.up && "down",
                  partition.preemption && "preemptible",
                  partition.max_time && `up to ${duration(partition.max_time)}`,
                ]
                  .filter(Boolean)
                  .join(", ")}
              </span>
            </div>
            {[...shares(partition)].map(([what, [free, total]]) => (
              <label class="preempt-share">
                <span>{what}</span>
                <progress max={total} value={free} />
                <span>
                  {free} of {total}
                </span>
              </label>
            ))}
          </div>
        ))}
      </div>
    </div>
  );
}
