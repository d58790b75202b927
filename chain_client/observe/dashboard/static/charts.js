// The charts of what witnesses report, drawn by uPlot.

import { h, render } from "./dom.js";
import { bytes, compact, count, figure, NONE, visible } from "./format.js";
import { quiet, theirs } from "./parts.js";

const FONT = "12px Helvetica, Arial, sans-serif";
const FEW_POINTS = 30;
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9].flatMap((power) =>
  [1, 2, 5].map((digit) => digit * 10 ** power),
);

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** A series' last known point, or null. */
export function latest({ step }, { value }) {
  const place = value.findLastIndex((each) => each !== null);
  return place < 0 ? null : { step: step[place], value: value[place], isCurrent: place === step.length - 1 };
}

export class Charts {
  element = h("div", { class: "charts" });
  #charts = new Map();

  show(history) {
    const drawn = history?.charts ?? { step: [], loss: { value: [] }, evals: [] };
    const others = [
      { id: "speed", title: "Tokens a second", series: drawn.tokens_per_sec, tone: "teal", format: compact },
      {
        id: "bandwidth",
        title: "Download a second",
        series: drawn.bandwidth_per_sec,
        tone: "amber",
        format: bytes,
      },
      ...drawn.evals.map((series) => ({
        id: `eval ${series.name}`,
        title: series.name,
        series,
        tone: "rose",
      })),
    ];
    const wanted = [
      { id: "loss", title: "Loss", series: drawn.loss, tone: "accent", note: coverage(history) },
      ...others.filter(({ series }) => series && latest(drawn, series)),
    ];
    const charts = new Map(wanted.map((each) => [each.id, this.#charts.get(each.id) ?? new Chart(each)]));
    this.#charts.forEach((chart, id) => charts.has(id) || chart.destroy());
    if (JSON.stringify([...charts.keys()]) !== JSON.stringify([...this.#charts.keys()])) {
      this.element.replaceChildren(...[...charts.values()].map((chart) => chart.element));
    }
    this.#charts = charts;
    wanted.forEach((each) => charts.get(each.id).show(drawn, each.series, each.note, absence(history)));
  }
}

function absence(history) {
  if (history?.signers.length) return "No witness has reported a usable loss.";
  return !history || history.status === "loading"
    ? "Reading the run's history…"
    : "No witness has landed yet.";
}

function coverage(history) {
  if (!history) return null;
  const { status, listed, unread, charts } = history;
  const notes = [
    // A live run always has a few on their way.
    status === "loading" &&
      unread > 100 &&
      `Reading history: ${count(listed - unread)} of ${count(listed)} transactions`,
    status === "partial" && "The RPC lacks part of this run's history",
    charts.steps_per_point > 1 && `Each point is the median of ${count(charts.steps_per_point)} steps`,
  ];
  return notes.filter(Boolean).join(" · ") || null;
}

class Chart {
  #caption = h("figcaption", { class: "heading" });
  #area = h("div", { class: "plot", role: "img" });
  #message = h("p", { class: "empty" });
  #note = h("p", { class: "quiet" });
  #theme = matchMedia("(prefers-color-scheme: dark)");
  #resizing = new ResizeObserver(() => this.#plot?.setSize(this.#size()));
  #plot = null;
  #last = null;
  #shown = "";

  constructor({ id, title, tone, format = figure }) {
    Object.assign(this, { title, tone, format });
    const parts = [this.#caption, this.#area, this.#message, this.#note];
    this.element = h("figure", { class: "card", id: id === "loss" && id }, parts);
    this.#resizing.observe(this.#area);
    this.#theme.onchange = () => this.#plot?.redraw(false, true);
  }

  destroy() {
    this.#resizing.disconnect();
    this.#theme.onchange = null;
    this.#plot?.destroy();
  }

  show(drawn, series, note, absent) {
    this.#last = latest(drawn, series);
    this.#area.hidden = !this.#last;
    render(this.#message, !this.#last && absent);
    render(this.#note, note ?? null);
    const data = [drawn.step, series.value, series.low, series.high];
    if (this.#last && JSON.stringify(data) !== this.#shown) {
      this.#shown = JSON.stringify(data);
      this.#draw(data);
      const points = `${count(series.value.filter((value) => value !== null).length)} points`;
      const end = `ending with ${this.format(this.#last.value)} at step ${count(this.#last.step)}`;
      this.#area.setAttribute("aria-label", `${visible(this.title)}: ${points}, ${end}`);
    }
    this.#showCaption();
  }

  #draw(data) {
    if (!this.#plot) {
      this.#plot = new uPlot(this.#options(), data, this.#area);
      return;
    }
    // A viewer who has zoomed in stays there, for as long as those steps exist.
    const [{ min, max }, [steps]] = [this.#plot.scales.x, this.#plot.data];
    const isZoomed = (min > steps[0] || max < steps.at(-1)) && min < data[0].at(-1);
    this.#plot.setData(data, !isZoomed);
    if (isZoomed) this.#plot.setScale("x", { min, max });
  }

  #showCaption() {
    const place = this.#last && this.#plot ? this.#plot.cursor.idx : null;
    const [step, value] = this.#plot?.data.map((values) => values[place]) ?? [];
    const point = step === undefined ? this.#last : { step, value };
    const reading = point && [
      h("b", {}, point.value === null ? NONE : this.format(point.value)),
      quiet(` at step ${count(point.step)}`),
    ];
    render(this.#caption, h("h2", {}, theirs(this.title)), h("p", {}, reading));
  }

  #size() {
    return { width: this.#area.clientWidth, height: this.#area.clientHeight };
  }

  #options() {
    const axis = { font: FONT, stroke: () => colour("quiet"), ticks: { show: false }, grid: { show: false } };
    const labels = (format) => (_, values) => values.map(format);
    const line = () => colour(this.tone);
    const extreme = { width: 0, points: { show: false } };
    const fromZero = (_, low, high) => uPlot.rangeNum(Math.min(low, 0), high || 1, 0.1, true);
    return {
      ...this.#size(),
      padding: [8, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false } },
      scales: {
        x: {
          time: false,
          range: (_, first, last) => (first === last ? [first - 1, last + 1] : [first, last]),
        },
        y: this.element.id === "loss" ? {} : { range: fromZero },
      },
      axes: [
        { ...axis, size: 24, space: 70, incrs: WHOLE_STEPS, values: labels(count) },
        {
          ...axis,
          size: 56,
          space: 36,
          grid: { stroke: () => colour("line"), width: 1 },
          values: labels(this.format),
        },
      ],
      series: [
        {},
        { stroke: line, width: 2, points: { show: true, size: 5, fill: line, filter: lonePoints } },
        extreme,
        extreme,
      ],
      bands: [{ series: [3, 2], fill: () => `${line()}38` }],
      hooks: { setCursor: [() => this.#showCaption()] },
    };
  }
}

/** A point with no neighbour makes no line, so it gets a dot. So does each of only a few. */
function lonePoints({ data: [, values] }) {
  const isKnown = (place) => (values[place] ?? null) !== null;
  const needsDot = (place) => values.length <= FEW_POINTS || !(isKnown(place - 1) || isKnown(place + 1));
  return [...values.keys()].filter((place) => isKnown(place) && needsDot(place));
}
