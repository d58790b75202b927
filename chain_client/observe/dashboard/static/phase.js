// How far a run has come, where its round stands, and what it is waiting for.

import { h } from "./dom.js";
import { count, duration, percent, plural } from "./format.js";
import { bar, key, quiet, stepsOf } from "./parts.js";

const CYCLE = {
  WaitingForMembers: "Gather",
  Warmup: "Warm up",
  RoundTrain: "Train",
  RoundWitness: "Witness",
  Cooldown: "Cool down",
};
const STILL = {
  Uninitialized: "Its owner has not started this run.",
  Paused: "Its owner has paused this run.",
  Finished: "Training is complete.",
  Closed: "This run has been closed, and its account is gone. Its history remains.",
};
const MOST_NAMED = 4;
const OVERDUE_SECONDS = 30;

export function phaseCard({ run, cluster, trouble }) {
  const still = run.phase in STILL && h("p", { class: "waiting" }, STILL[run.phase]);
  if (!run.total_steps) return h("div", { class: "card" }, still);
  const { step, last, done } = stepsOf(run);
  const current = h("b", { id: "step" }, count(step));
  const steps = h("p", { class: "steps" }, "Step ", current, ` of ${count(last)}`);
  const share = percent(Math.floor(Math.min(done / (last || 1), 1) * 1000) / 1000);
  const progress = h(
    "div",
    {},
    h("div", { class: "heading" }, steps, quiet(still ? share : `epoch ${count(run.epoch)} · ${share}`)),
    bar(done, last, "Steps"),
  );
  const now = still || h("div", {}, cycle(run.phase), waiting(run, cluster, !trouble));
  return h("div", { class: "card phase" }, progress, now);
}

function cycle(phase) {
  const stages = Object.entries(CYCLE).map(([name, label]) =>
    h("li", { "aria-current": name === phase && "step" }, label),
  );
  return h("ol", { class: "cycle", "aria-label": "Phase" }, stages);
}

function waiting({ phase, detail }, cluster, isCurrent) {
  const time =
    isCurrent && h("b", { id: "time-left" }, timeLeft(detail, Math.max(cluster.time, detail.since)));
  const pausing = detail.pending_pause && " A pause follows.";
  return h("p", { class: "waiting" }, h("span", {}, awaited(phase, detail, cluster), pausing), time);
}

function awaited(phase, { clients, clients_needed: needed }, cluster) {
  if (phase === "Cooldown") return "The epoch is ending.";
  if (phase === "WaitingForMembers") {
    const joined = clients.filter((client) => client.joined_for_next_epoch).length;
    return joined < needed
      ? `${joined} of the ${needed} needed have joined.`
      : `${plural(joined, "client")} ready to start.`;
  }
  const late = clients.filter((client) => client.witness === "awaited");
  if (!late.length) return "Every witness has landed.";
  const names = late
    .slice(0, MOST_NAMED)
    .map((client, place) => [place > 0 && ", ", key(client.wallet, cluster)]);
  return ["Waiting for ", names, late.length > MOST_NAMED && ` and ${late.length - MOST_NAMED} more`];
}

function timeLeft({ since, deadline }, now) {
  if (deadline === null) return `for ${duration(now - since)}`;
  if (deadline > now) return `${duration(deadline - now)} left`;
  // The chain moves on only when some client sends a tick.
  return now - deadline < OVERDUE_SECONDS ? "due now" : `no tick for ${duration(now - deadline)}`;
}
