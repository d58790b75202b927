// The page of one run and its clients.

import { Charts, latest } from "./charts.js";
import * as ui from "./components.js";
import { h, render } from "./dom.js";
import { ago, compact, count, NONE, percent, plural, precise, printable, tokenAmount } from "./format.js";
import { phaseCard } from "./phase.js";

const RECENT = 8;
const STATES = { Healthy: "good", Dropped: "bad", Ejected: "bad", Withdrawn: "idle" };
const INSTRUCTIONS = {
  init_coordinator: "Created",
  run_create: "Created",
  free_coordinator: "Closed",
  update: "Updated",
  run_update: "Updated",
  update_client_version: "Set the version",
  set_future_epoch_rates: "Set the rates",
  set_paused: "Paused or resumed",
  join_run: "Joined",
  tick: "Tick",
  witness: "Witness",
  warmup_witness: "Warm-up witness",
  health_check: "Health check",
  checkpoint: "Checkpoint",
  participant_claim: "Claimed",
};

export function runPage(query) {
  const [top, bottom] = [h("section"), h("div", { class: "pair" })];
  const [charts, clients] = [new Charts(), ui.walletsCard("Clients")];

  function show(replies) {
    const { run, cluster } = replies.run;
    // Between two replies the id may have passed to another run, or the RPC to another network.
    const isSame = (reply) =>
      reply?.history.account === run.account && reply.cluster.genesis_hash === cluster.genesis_hash;
    const history = isSame(replies.history) ? replies.history.history : null;
    document.title = `${printable(run.run_id)} · chain-client`;
    const about = [run.name !== "" && h("code", {}, ui.untrusted(run.run_id)), ui.untrusted(run.description)];
    const title = ui.pageTitle(ui.untrusted(run.name || run.run_id), ui.phaseBadge(run.phase), about);
    render(top, title, phaseCard(replies.run), tiles(run, history));
    charts.show(history);
    clients.element.hidden = !run.detail;
    const statusOf = (wallet) => walletStatus(run, history, wallet);
    if (run.detail) clients.show(statusOf, (wallet) => clientsTable(run, history, cluster, wallet));
    render(bottom, transactions(history, cluster), details(run, cluster));
  }

  const which = new URLSearchParams([...query].filter(([name]) => ["id", "account"].includes(name)));
  const routes = { run: `/api/run?${which}`, history: `/api/history?${which}` };
  return { parts: [top, charts.element, clients.element, bottom], routes, show };
}

function tiles(run, history) {
  const reported = (label, series, format, unit) => {
    const last = history && latest(history.charts, history.charts[series]);
    if (!last) return ui.tile(label, NONE, "not reported");
    return ui.tile(label, format(last.value), last.isCurrent ? unit : `none since step ${count(last.step)}`);
  };
  const witnesses = history && count(history.signers.reduce((sum, signer) => sum + signer.witnesses, 0));
  const signers = history?.signers.length;
  return h("dl", { class: "tiles" }, [
    reported("Loss", "loss", precise, "reported by witnesses"),
    reported("Throughput", "tokens_per_sec", compact, "tokens per second"),
    run.detail && ui.tile("Trained", compact(run.tokens), "tokens"),
    ui.tile("Witnesses", witnesses ?? NONE, signers ? `from ${plural(signers, "wallet")}` : "none yet"),
  ]);
}

function reward(points, { token }) {
  return token ? `${tokenAmount(points, token.decimals)} tokens` : plural(points, "point");
}

function stateOf(client) {
  if (client.missed_steps.length) return ui.badge(`Missed step ${count(client.missed_steps.at(-1))}`, "bad");
  if (client.state) return ui.badge(client.state, STATES[client.state]);
  return client.joined_for_next_epoch ? ui.badge("Next epoch", "wait") : ui.badge("Away", "idle");
}

function clientsTable({ detail }, history, cluster, wallet) {
  if (!detail.clients.length) return ui.empty("Nobody has joined yet.");
  const signers = new Map(history?.signers.map((signer) => [signer.wallet, signer]));
  const reported = (name, format) => (client) => {
    const value = signers.get(client.wallet)?.[name] ?? null;
    return value === null ? NONE : format(value);
  };
  const fraction = (value) => (value >= 0 && value <= 1 ? percent(value) : NONE);
  const earned = (client) => tokenAmount(client.earned, detail.token?.decimals ?? 0);
  const columns = [
    ["Wallet", null, (client) => ui.explorerLink(client.wallet, cluster)],
    ["State", null, stateOf],
    ["This round", null, witnessOf],
    ["Witnesses", "number wide", reported("witnesses", count)],
    ["Last witness", "number wide", reported("time", (time) => ui.muted(ago(time, cluster.time)))],
    ["Loss", "number wide", reported("loss", precise)],
    ["Busy", "number wide", reported("efficiency", fraction)],
    [detail.token ? "Earned" : "Points", "number", earned],
  ];
  const isOwn = (client) => client.wallet === wallet;
  const rank = (client) =>
    [isOwn(client), client.state, client.joined_for_next_epoch, true].findIndex(Boolean);
  const rows = detail.clients.toSorted((one, other) => rank(one) - rank(other));
  return ui.table("Clients", columns, rows, isOwn);
}

function witnessOf(client) {
  if (client.witness === "awaited") return h("span", { class: "awaited" }, "Pending");
  return client.witness ? "Landed" : NONE;
}

function walletStatus({ detail }, history, wallet) {
  const client = detail.clients.find((each) => each.wallet === wallet);
  if (!client) return "This wallet has never joined this run.";
  const witnesses = history?.signers.find((signer) => signer.wallet === wallet)?.witnesses ?? 0;
  const landed =
    history !== null && ` ${count(witnesses)} of its witnesses ${witnesses === 1 ? "has" : "have"} landed.`;
  const earned = ` It has earned ${reward(client.earned, detail)}.`;
  return [h("b", {}, membership(client)), earned, expectedReward(client, detail), landed];
}

function membership(client) {
  if (client.missed_steps.length)
    return `The witnesses did not receive this wallet's result for step ${count(client.missed_steps.at(-1))}.`;
  if (client.state === "Healthy") return "This wallet is a member of this epoch.";
  if (client.state) return `This wallet was ${client.state.toLowerCase()} from this epoch.`;
  return client.joined_for_next_epoch
    ? "This wallet has joined for the next epoch."
    : "This wallet is not in an epoch now.";
}

function expectedReward(client, detail) {
  // Nobody is rewarded for an epoch that ends in a pause.
  if (client.state !== "Healthy" || detail.pending_pause) return null;
  const members = detail.clients.filter((each) => each.state === "Healthy").length;
  const share = BigInt(detail.points_per_epoch) / BigInt(members);
  return share > 0n && ` If it stays to the end, this epoch adds about ${reward(share, detail)}.`;
}

function transactions(history, cluster) {
  const instruction = (row) => {
    if (!row.succeeded) return h("span", { class: "failed" }, "Failed");
    const step = row.step !== null && ui.muted(` step ${count(row.step)}`);
    return [INSTRUCTIONS[row.instruction] ?? "Other", step];
  };
  const columns = [
    ["Instruction", null, instruction],
    ["Signer", null, (row) => (row.signer ? ui.explorerLink(row.signer, cluster) : NONE)],
    ["Signature", "wide", (row) => ui.explorerLink(row.signature, cluster, { kind: "tx" })],
    ["Time", "number", (row) => ui.muted(ago(row.time, cluster.time))],
  ];
  const rows = history?.transactions.slice(0, RECENT) ?? [];
  const body = rows.length ? ui.table("Recent transactions", columns, rows) : ui.empty("None read yet.");
  return ui.card("transactions", ui.heading(h("h2", {}, "Recent transactions")), body);
}

function details(run, cluster) {
  const { model = null, token = null, owner = null, client_version: version = "" } = run.detail ?? {};
  const whole = (address) => address && ui.explorerLink(address, cluster, { whole: true });
  const points = run.detail?.points_per_epoch;
  return ui.detailsCard({
    Model: model && [model.architecture, run.parameters && `, ${compact(run.parameters)} parameters`],
    "Sequence length": model && plural(model.max_seq_len, "token"),
    Checkpoint: model && checkpoint(model.checkpoint),
    "Client version": version ? ui.untrusted(version) : null,
    Reward: run.detail && (points === "0" ? "None" : `${reward(points, run.detail)} per epoch, shared`),
    "Reward mint": whole(token && token.mint),
    Owner: whole(owner),
    Account: whole(run.account),
  });
}

function checkpoint({ kind, location, revision }) {
  if (location === null) return kind;
  const text = ui.untrusted(revision ? `${location}@${revision}` : location);
  const isOnHub = ["Hub", "P2P"].includes(kind) && /^\w[\w.-]*\/\w[\w.-]*$/.test(location);
  const tree = /^\w[\w.-]*$/.test(revision ?? "") ? `/tree/${revision}` : "";
  const source = isOnHub ? ui.link(`https://huggingface.co/${location}${tree}`, text) : text;
  return kind.startsWith("P2P") ? ["Held by the members; originally ", source] : source;
}
