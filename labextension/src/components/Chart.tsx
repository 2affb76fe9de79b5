import { useEffect, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { labels } from "../format";
import type { ChartSeries } from "../protocol";

interface Props {
  /** One, or one for each colour of the palette. */
  lines: (ChartSeries | undefined)[];
  title: string;
  show: (value: number) => string;
  overTime?: boolean;
}

/** They stand out from a light page and from a dark one. */
export const PALETTE = [
  "#1e88e5",
  "#ef6c00",
  "#43a047",
  "#d81b60",
  "#9575cd",
  "#00acc1",
  "#afa000",
  "#8d6e63",
];

const withoutRepeats = (texts: string[]) =>
  texts.map((text, n) => (text === texts[n - 1] ? "" : text));

const pointsIn = (values: ArrayLike<unknown>) =>
  Array.from(values).filter((y) => typeof y === "number").length;

export function Chart({ lines, title, show, overTime = false }: Props) {
  const box = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot>();
  const [pointed, point] = useState<number | null>(null);
  const single = lines.length === 1;

  useEffect(() => {
    const node = box.current!;
    const colour = (property: "color" | "borderColor" | "accentColor") => () =>
      getComputedStyle(node)[property];
    const axis: uPlot.Axis = {
      stroke: colour("color"),
      grid: { stroke: colour("borderColor"), width: 1 },
      ticks: { show: false },
      font: `10px ${getComputedStyle(node).fontFamily}`,
    };
    const time = (at: number) => new Date(at * 1000).toTimeString().slice(0, 8);
    const chart = new uPlot(
      {
        width: node.clientWidth,
        height: node.clientHeight,
        padding: [8, 20, 0, 0],
        legend: { show: false },
        cursor: { y: false, drag: { x: false } },
        scales: {
          // A single point needs some room on both sides.
          x: {
            time: overTime,
            range: (_, from, to) => (from === to ? [from - 1, to + 1] : [from, to]),
          },
          y: overTime ? { range: (_, __, most) => [0, most * 1.1 || 1] } : {},
        },
        axes: [
          {
            ...axis,
            size: 22,
            space: 70,
            values: (_, at) => withoutRepeats(at.map(overTime ? time : String)),
          },
          {
            ...axis,
            size: (_, texts) => Math.max(52, ...(texts ?? []).map((text) => 10 + 6 * text.length)),
            space: 24,
            values: (_, at) => (overTime ? withoutRepeats(at.map(show)) : labels(at, show)),
          },
        ],
        series: [
          {},
          ...lines.map((_, n) => ({
            stroke: single ? colour("accentColor") : PALETTE[n],
            width: 1.5,
            points: {
              show: (chart: uPlot, at: number) => pointsIn(chart.data[at]) <= (single ? 30 : 1),
              fill: single ? colour("accentColor") : PALETTE[n],
            },
          })),
        ],
        hooks: { setCursor: [({ cursor }) => point(cursor.idx ?? null)] },
      },
      [[], ...lines.map(() => [])],
      node,
    );
    plot.current = chart;
    const sizes = new ResizeObserver(() =>
      chart.setSize({ width: node.clientWidth, height: node.clientHeight }),
    );
    const themes = new MutationObserver(() => setTimeout(() => chart.redraw(), 300));
    sizes.observe(node);
    themes.observe(document.body, { attributes: true });
    return () => {
      sizes.disconnect();
      themes.disconnect();
      chart.destroy();
    };
  }, [lines.length]);
  useEffect(() => {
    const tables = lines.map((line): uPlot.AlignedData => [line?.x ?? [], line?.y ?? []]);
    plot.current!.setData(single ? tables[0] : uPlot.join(tables));
  }, lines);

  function reading({ x, y, over }: ChartSeries): string {
    const index = Math.min(pointed ?? Infinity, y.length - 1);
    const where = overTime ? "" : ` at ${over} ${x[index].toLocaleString()}`;
    return (y[index] === null ? "not finite" : show(y[index])) + where;
  }

  return (
    <figure class="preempt-chart">
      <figcaption>
        <b>{title}</b>
        <span class="preempt-dim">{single && lines[0] && reading(lines[0])}</span>
      </figcaption>
      <div ref={box} role="img" aria-label={`Chart of ${title}`} />
    </figure>
  );
}
