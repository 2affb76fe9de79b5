/** The plots, tables and HTML that a job's cell has displayed. */
import { count } from "../format";
import { useTopic } from "../host";
import type { Output } from "../protocol";

function One({ forms }: Pick<Output, "forms">) {
  const picture = Object.keys(forms).find((kind) => kind.startsWith("image/"));
  // The server or the kernel has cleaned it, or has put it in a sandboxed frame.
  if ("text/html" in forms) return <div dangerouslySetInnerHTML={{ __html: forms["text/html"] }} />;
  if (picture)
    return <img alt={forms["text/plain"]} src={`data:${picture};base64,${forms[picture]}`} />;
  return <pre>{forms["text/plain"]}</pre>;
}

export function Outputs({ job, empty = "" }: { job: string; empty?: string }) {
  const found = useTopic("outputs", job).value;
  if (!found?.outputs.length) return found && empty ? <p class="preempt-dim">{empty}</p> : null;
  return (
    <div class="preempt-outputs" role="region" aria-label="Output" tabIndex={0}>
      {found.earlier > 0 && (
        <p class="preempt-dim">
          {count(found.earlier, "earlier output")} not shown. The log has their text, and Files
          their pictures.
        </p>
      )}
      {found.outputs.map(({ key, forms }) => (
        <One key={key} forms={forms} />
      ))}
    </div>
  );
}
