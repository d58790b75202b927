// Chooses the page, asks its JSON routes again and again, and says when they cannot answer.

import { h, render } from "./dom.js";
import { homePage } from "./home.js";
import { empty, link, quiet } from "./parts.js";
import { poolPage } from "./pool.js";
import { runPage } from "./run.js";

const PAGES = { "/": homePage, "/run": runPage, "/pool": poolPage };
const PAUSE_MS = 1000;
const HIDDEN_PAUSE_MS = 30_000;
const TIMEOUT_MS = 60_000;

// A page has `parts`, which are its elements, `routes`, and `show(replies)`, by route. The first route is
// the one that it cannot do without.
const page = PAGES[location.pathname](new URLSearchParams(location.search));
const main = document.querySelector("main");
const [essential] = Object.keys(page.routes);
const replies = {};
const troubles = {};

async function ask(name, url) {
  const reply = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => null);
  const body = await reply?.json().catch(() => null);
  troubles[name] = body ? body.trouble : "the dashboard's own server does not answer; is it still running?";
  if (body && reply.ok) {
    replies[name] = body;
  } else if (body && reply.status < 500) {
    replies[name] = troubles[name] = null;
    if (name === essential)
      showNotice("Nothing here", sentence(body.trouble), " ", link("/", "See all runs"));
  } else if (name === essential && !replies[name]) {
    showNotice("Nothing to show yet", "The page will fill in by itself.");
  }
  if (replies[essential]) {
    if (!main.contains(page.parts[0])) main.replaceChildren(...page.parts);
    page.show(replies);
  }
  showStatus(body?.cluster);
}

function showNotice(title, ...text) {
  if (main.contains(page.parts[0])) main.replaceChildren();
  render(main, h("section", { class: "card notice" }, h("h1", {}, title), empty(text)));
}

function showStatus(cluster) {
  const trouble = Object.values(troubles).find(Boolean);
  const stale = Object.values(replies).some(Boolean) && "What you see may be out of date. ";
  const banner = trouble && h("p", {}, h("b", {}, stale), sentence(trouble), " Still trying.");
  render(document.querySelector("#trouble"), banner ?? null);
  const status = document.querySelector("#cluster");
  status.className = trouble ? "bad" : "good";
  if (cluster) render(status, cluster.name.replace(/^a /, ""), quiet(cluster.rpc));
}

const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}`.replace(/([^.?])$/, "$1.");

function pause() {
  return new Promise((resolve) => {
    const signal = AbortSignal.timeout(document.hidden ? HIDDEN_PAUSE_MS : PAUSE_MS);
    signal.addEventListener("abort", resolve);
    document.addEventListener("visibilitychange", resolve, { signal });
  });
}

// Each route has its own loop, so that a long history never holds up the run's state.
Object.entries(page.routes).forEach(async ([name, url]) => {
  for (;;) {
    await ask(name, url).catch(reportError);
    await pause();
  }
});
