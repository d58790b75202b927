// The page of one run.

import { Charts, latest } from "./charts.js";
import { clientsTable, reward, walletStatus } from "./clients.js";
import * as ui from "./components.js";
import { h, render } from "./dom.js";
import { ago, compact, count, NONE, plural, precise, printable } from "./format.js";
import { phaseCard } from "./phase.js";

const RECENT = 8;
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
