// One run.

import { Charts, latest } from "./charts.js";
import { clientsTable, pay, standing } from "./clients.js";
import { h, render } from "./dom.js";
import { ago, compact, count, figure, NONE, plural, visible } from "./format.js";
import {
  empty,
  facts,
  heading,
  key,
  link,
  phaseBadge,
  quiet,
  table,
  theirs,
  tile,
  walletField,
} from "./parts.js";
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
  const [top, own, list] = [h("section"), h("p", { class: "standing" }), h("div")];
  const bottom = h("div", { class: "pair" });
  const charts = new Charts();
  let last;
  const field = walletField(() => show(last));
  const title = h("div", { class: "heading" }, h("h2", {}, "Clients"), field.element);
  const clients = h("section", { class: "card", id: "clients" }, title, own, list);

  function show(replies) {
    last = replies;
    const { run, cluster } = replies.run;
    // Between two replies the id may have passed to another run, or the RPC to another network.
    const isSame = (reply) =>
      reply?.history.account === run.account && reply.cluster.genesis_hash === cluster.genesis_hash;
    const history = isSame(replies.history) ? replies.history.history : null;
    document.title = `${visible(run.run_id)} · chain-client`;
    render(top, titleOf(run), phaseCard(replies.run), tiles(run, history));
    charts.show(history);
    clients.hidden = !run.detail;
    if (run.detail) {
      render(own, field.problem() ?? (field.wallet() && standing(run, history, field.wallet())));
      render(list, clientsTable(run, history, cluster, field.wallet()));
    }
    render(bottom, transactions(history, cluster), details(run, cluster));
  }

  const which = new URLSearchParams([...query].filter(([name]) => ["id", "account"].includes(name)));
  return {
    parts: [top, charts.element, clients, bottom],
    routes: { run: `/api/run?${which}`, history: `/api/history?${which}` },
    show,
  };
}

function titleOf(run) {
  const about = [run.name !== "" && h("code", {}, theirs(run.run_id)), theirs(run.description)];
  const name = h("h1", {}, theirs(run.name || run.run_id));
  return h("div", { class: "title" }, name, phaseBadge(run.phase), h("p", {}, about));
}

function tiles(run, history) {
  const reported = (label, series, format, unit) => {
    const last = history && latest(history.charts, history.charts[series]);
    if (!last) return tile(label, NONE, "not reported");
    return tile(label, format(last.value), last.isCurrent ? unit : `none since step ${count(last.step)}`);
  };
  const witnesses = history?.signers.reduce((sum, signer) => sum + signer.witnesses, 0);
  const signers = history?.signers.length;
  return h(
    "dl",
    { class: "tiles" },
    reported("Loss", "loss", figure, "as witnesses report it"),
    reported("Speed", "tokens_per_sec", compact, "tokens a second"),
    run.detail && tile("Trained", compact(run.tokens), "tokens"),
    tile(
      "Witnesses",
      history ? count(witnesses) : NONE,
      signers ? `from ${plural(signers, "wallet")}` : "none yet",
    ),
  );
}

function transactions(history, cluster) {
  const what = (row) => {
    if (!row.succeeded) return h("span", { class: "failed" }, "Failed");
    return [INSTRUCTIONS[row.instruction] ?? "Other", row.step !== null && quiet(` step ${count(row.step)}`)];
  };
  const columns = [
    ["What", null, what],
    ["Signer", null, (row) => (row.signer ? key(row.signer, cluster) : NONE)],
    ["Signature", "wide", (row) => key(row.signature, cluster, { kind: "tx" })],
    ["When", "number", (row) => quiet(ago(row.time, cluster.time))],
  ];
  const rows = history?.transactions.slice(0, RECENT) ?? [];
  const body = rows.length ? table("Recent transactions", columns, rows) : empty("None has been read yet.");
  return h("section", { class: "card", id: "transactions" }, heading("Recent transactions"), body);
}

function details(run, cluster) {
  const { model = null, token = null, owner = null, client_version: version = "" } = run.detail ?? {};
  const whole = (address) => address && key(address, cluster, { whole: true });
  const rows = {
    Model: model && [model.architecture, run.parameters && `, ${compact(run.parameters)} parameters`],
    Sample: model && plural(model.max_seq_len, "token"),
    Checkpoint: model && checkpoint(model.checkpoint),
    Client: version ? theirs(version) : null,
    Pay:
      run.detail &&
      (run.detail.points_per_epoch === "0"
        ? "Nothing"
        : `${pay(run.detail.points_per_epoch, run.detail)} an epoch, shared`),
    "Reward mint": whole(token && token.mint),
    Owner: whole(owner),
    Account: whole(run.account),
  };
  return h("section", { class: "card", id: "details" }, heading("Details"), facts(rows));
}

function checkpoint({ kind, location, revision }) {
  if (location === null) return kind;
  const text = theirs(revision ? `${location}@${revision}` : location);
  const isOnHub = ["Hub", "P2P"].includes(kind) && /^\w[\w.-]*\/\w[\w.-]*$/.test(location);
  const tree = /^\w[\w.-]*$/.test(revision ?? "") ? `/tree/${revision}` : "";
  const source = isOnHub ? link(`https://huggingface.co/${location}${tree}`, text) : text;
  return kind.startsWith("P2P") ? ["With the members; before that, ", source] : source;
}
