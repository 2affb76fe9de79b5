/** What holds a job up, with the evidence and the fix. */
import type { Explanation } from "../protocol";
import { Notice } from "./Notice";

function WithCommands({ text }: { text: string }) {
  return <>{text.split("`").map((part, n) => (n % 2 ? <code>{part}</code> : part))}</>;
}

export function Why({ findings, kind }: { findings: Explanation[]; kind?: "warn" | "error" }) {
  return (
    <>
      {findings.map(({ summary, evidence, fix, past }) =>
        past ? (
          <div class="preempt-dim" title={evidence.join("\n")}>
            Last restart: {summary}
          </div>
        ) : (
          <Notice kind={kind}>
            <div class="preempt-why">
              <b>{summary}</b>
              {evidence.length > 0 && (
                <ul aria-label="Evidence">
                  {evidence.map((line) => (
                    <li>{line}</li>
                  ))}
                </ul>
              )}
              <WithCommands text={fix} />
            </div>
          </Notice>
        ),
      )}
    </>
  );
}
