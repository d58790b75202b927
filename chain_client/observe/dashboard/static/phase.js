// A run's progress, its current phase, and what it is waiting for.

import { bar, explorerLink, heading, muted, stepProgress } from "./components.js";
import { h } from "./dom.js";
import { count, duration, percent, plural } from "./format.js";

const STAGES = {
  WaitingForMembers: "Join",
  Warmup: "Warm up",
  RoundTrain: "Train",
  RoundWitness: "Witness",
  Cooldown: "Cool down",
};
const INACTIVE = {
  Uninitialized: "The owner has not started this run.",
  Paused: "The owner has paused this run.",
  Finished: "Training is complete.",
  Closed: "This run has been closed, and its account is gone. Its history remains.",
};
const MAX_NAMED = 4;
const OVERDUE_SECONDS = 30;

export function phaseCard({ run, cluster, trouble }) {
  const inactive = run.phase in INACTIVE && h("p", { class: "waiting" }, INACTIVE[run.phase]);
  if (!run.total_steps) return h("div", { class: "card" }, inactive);
  const { step, last, done } = stepProgress(run);
  const current = h("b", { id: "step" }, count(step));
  const steps = h("p", { class: "steps" }, "Step ", current, ` of ${count(last)}`);
  const share = percent(Math.floor(Math.min(done / (last || 1), 1) * 1000) / 1000);
  const position = muted(inactive ? share : `epoch ${count(run.epoch)} · ${share}`);
  const progress = h("div", {}, heading(steps, position), bar(done, last, "Steps"));
  const now = inactive || h("div", {}, stageList(run.phase), waiting(run, cluster, !trouble));
  return h("div", { class: "card phase" }, progress, now);
}

function stageList(phase) {
  const stage = ([name, label]) => h("li", { "aria-current": name === phase && "step" }, label);
  return h("ol", { class: "stages", "aria-label": "Phase" }, Object.entries(STAGES).map(stage));
}

function waiting({ phase, detail }, cluster, isCurrent) {
  const time =
    isCurrent && h("b", { id: "time-left" }, timeLeft(detail, Math.max(cluster.time, detail.since)));
  const pausing = detail.pending_pause && " The run will then pause.";
  return h("p", { class: "waiting" }, h("span", {}, waitingFor(phase, detail, cluster), pausing), time);
}

function waitingFor(phase, { clients, clients_needed: needed }, cluster) {
  if (phase === "Cooldown") return "The epoch is ending.";
  if (phase === "WaitingForMembers") {
    const joined = clients.filter((client) => client.joined_for_next_epoch).length;
    return joined < needed
      ? `${joined} of the ${needed} needed have joined.`
      : `${plural(joined, "client")} ready to start.`;
  }
  const late = clients.filter((client) => client.witness === "awaited");
  if (!late.length) return "Every witness has landed.";
  const name = ({ wallet }, index) => [index > 0 && ", ", explorerLink(wallet, cluster)];
  const names = late.slice(0, MAX_NAMED).map(name);
  return ["Waiting for ", names, late.length > MAX_NAMED && ` and ${late.length - MAX_NAMED} more`];
}

function timeLeft({ since, deadline }, now) {
  if (deadline === null) return `for ${duration(now - since)}`;
  if (deadline > now) return `${duration(deadline - now)} left`;
  // The phase changes only when some client sends a tick.
  return now - deadline < OVERDUE_SECONDS ? "due now" : `no tick for ${duration(now - deadline)}`;
}
