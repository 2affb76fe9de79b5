/** What a job uses of its worker, and a shell or a port on it. */
import { useState } from "preact/hooks";
import { size } from "../format";
import { useHost, useTask, type HostActions } from "../host";
import { hasEnded, type JobRow } from "../protocol";
import { Outcome } from "./Notice";
import { Fact } from "./Overview";

const SERVERS: Record<string, [port: number, command: string]> = {
  TensorBoard: [6006, "tensorboard --logdir . --port 6006"],
  MLflow: [5000, "mlflow ui --port 5000"],
  Other: [8000, ""],
};

export function PortLink({ job, port }: { job: string; port: number }) {
  return (
    <p>
      <a href={useHost().actions?.address(job, port)} target="_blank" rel="noopener">
        Open port {port} of job {job}
      </a>
    </p>
  );
}

function Forward({ job, ports, actions }: { job: string; ports: number[]; actions: HostActions }) {
  const [[port, command], set] = useState(SERVERS.TensorBoard);
  const task = useTask();

  function onSubmit(event: Event) {
    event.preventDefault();
    task.run("", () => actions.forward(job, port, command));
  }

  return (
    <form onSubmit={onSubmit}>
      <div class="preempt-tools preempt-forward">
        <select aria-label="Server" onChange={(event) => set(SERVERS[event.currentTarget.value])}>
          {Object.keys(SERVERS).map((name) => (
            <option>{name}</option>
          ))}
        </select>
        <input
          type="number"
          aria-label="Port"
          required
          min={1}
          max={65535}
          value={Number.isNaN(port) ? "" : port}
          onInput={(event) => set([event.currentTarget.valueAsNumber, command])}
        />
        <input
          type="text"
          aria-label="Command that serves the port"
          placeholder="Command, if the job does not serve it"
          value={command}
          onInput={(event) => set([port, event.currentTarget.value])}
        />
        <button class="preempt-button">Forward</button>
      </div>
      <Outcome task={task} />
      {ports.map((opened) => (
        <PortLink job={job} port={opened} />
      ))}
    </form>
  );
}

export function Worker({ row }: { row: JobRow }) {
  const job = row.status;
  const { actions } = useHost();
  const task = useTask();
  const { memory, cpus, gpu_memory: onGpu } = job.usage;
  return (
    <>
      <dl class="preempt-facts">
        <Fact name="Host">{job.attempts[job.attempts.length - 1]?.host ?? "none yet"}</Fact>
        {memory !== null && <Fact name="Peak memory">{size(memory)}</Fact>}
        {cpus !== null && <Fact name="Peak cores">{cpus.toFixed(1)}</Fact>}
        {onGpu !== null && <Fact name="Peak GPU memory">{size(onGpu)}</Fact>}
        <Fact name="On this disk">{size(row.disk)}</Fact>
        {job.fallbacks.length > 0 && <Fact name="Falls back to">{job.fallbacks.join(", ")}</Fact>}
      </dl>
      {actions ? (
        <>
          <div class="preempt-tools">
            <button
              class="preempt-button"
              onClick={() => task.run("", () => actions.shell(job.id))}
            >
              Open a shell
            </button>
          </div>
          <Outcome task={task} />
          {!hasEnded(job) && <Forward job={job.id} ports={row.ports} actions={actions} />}
        </>
      ) : (
        <p class="preempt-dim">
          <code>preempt shell {job.id}</code> in a terminal opens a shell there, and{" "}
          <code>preempt forward {job.id} PORT</code> reaches a port.
        </p>
      )}
    </>
  );
}
