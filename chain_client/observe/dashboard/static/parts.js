// The pieces that several pages share.

import { h } from "./dom.js";
import { shortKey, visible } from "./format.js";

const PHASES = {
  Uninitialized: ["Not started", "idle"],
  WaitingForMembers: ["Waiting for members", "wait"],
  Warmup: ["Warming up", "good"],
  RoundTrain: ["Training", "good"],
  RoundWitness: ["Training", "good"],
  Cooldown: ["Cooling down", "good"],
  Paused: ["Paused", "wait"],
  Finished: ["Finished", "done"],
  Closed: ["Closed", "idle"],
  Unreadable: ["Unreadable", "bad"],
};
const PUBLIC_CLUSTERS = ["mainnet-beta", "devnet", "testnet"];

export const badge = (text, tone) => h("span", { class: `badge ${tone}` }, text);
export const phaseBadge = (phase) => badge(...PHASES[phase]);
export const phaseTone = (phase) => PHASES[phase][1];
export const empty = (...text) => h("p", { class: "empty" }, text);
export const quiet = (...text) => h("span", { class: "quiet" }, text);
export const link = (href, ...text) => h("a", { href, rel: "noreferrer" }, text);

/** Text from the chain, which must not turn its neighbours around. */
export const theirs = (text) => h("bdi", {}, visible(text));

/** A run takes steps 1 to `total_steps` - 1, and has finished when it reaches `total_steps`. */
export function stepsOf(run) {
  const last = run.total_steps - 1;
  return { step: Math.min(run.step, last), last, done: Math.max(run.step - 1, 0) };
}

export function heading(title, aside = null) {
  return h("div", { class: "heading" }, h("h2", {}, title), aside && h("p", { class: "quiet" }, aside));
}

export function bar(value, max, label) {
  return h("progress", { value: Math.min(value, max), max: max || 1, "aria-label": label });
}

export function tile(label, value, note = null) {
  return h("div", { class: "tile" }, h("dt", {}, label), h("dd", {}, h("b", {}, value), quiet(note)));
}

/** Labels and values. A row whose value is null is left out. */
export function facts(rows) {
  const present = Object.entries(rows).filter(([, value]) => value !== null);
  return h(
    "dl",
    { class: "facts" },
    present.map(([label, value]) => [h("dt", {}, label), h("dd", {}, value)]),
  );
}

/** Each column is `[title, class, cell]`. Those of the class `wide` are left out on a phone. */
export function table(label, columns, rows, isOwn = () => false) {
  const head = columns.map(([title, kind]) => h("th", { scope: "col", class: kind }, title));
  const body = rows.map((row) =>
    h(
      "tr",
      { class: isOwn(row) && "own" },
      columns.map(([, kind, cell]) => h("td", { class: kind }, cell(row))),
    ),
  );
  const element = h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
  return h("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label }, element);
}

/** An address or a signature, linked to Solana's explorer on the clusters that it knows. */
export function key(text, cluster, { kind = "address", whole = false } = {}) {
  const shown = h("code", { title: text }, whole ? text : shortKey(text));
  if (!PUBLIC_CLUSTERS.includes(cluster.name)) return shown;
  return link(`https://explorer.solana.com/${kind}/${text}?cluster=${cluster.name}`, shown);
}

/** A field for the viewer's address, which stays in this browser. */
export function walletField(onChange) {
  const hints = { placeholder: "Paste its address", spellcheck: "false", autocomplete: "off" };
  const input = h("input", { id: "wallet", ...hints });
  const isAddress = (text) => /^[1-9A-HJ-NP-Za-km-z]{32,44}$/.test(text);
  input.value = new URLSearchParams(location.search).get("wallet") ?? localStorage.getItem("wallet") ?? "";
  const wallet = () => (isAddress(input.value.trim()) ? input.value.trim() : null);
  input.addEventListener("input", () => {
    // Anything but an address may be a secret key, pasted by mistake, and is not kept.
    localStorage.setItem("wallet", wallet() ?? "");
    onChange();
  });
  const problem = () => (input.value.trim() && !wallet() ? "That is not a public address." : null);
  return { element: h("label", { class: "wallet" }, "Your wallet", input), wallet, problem };
}
