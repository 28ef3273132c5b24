// What the figures and the chat box share: formats, DOM building, and calls to the server.
"use strict";

const REASONS = {
  hit: "reused what was known",
  new: "not seen before",
  diverged: "left a known prompt early",
  rewritten: "changed by the chat template",
  evicted: "seen, but no longer held",
  routed_for_load: "held by another replica",
  no_snapshot: "cached, but with no snapshot",
  store_not_read: "in the store, but not read",
  disabled: "reuse was off",
};
const KEY_ITEM = "warmroute-key";

const $ = (id) => document.getElementById(id);
const number = (value) => Math.round(value).toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const secondsSince = (time) => (performance.now() - time) / 1000;

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, count)) / 3));
  return `${+(count / 1000 ** power).toFixed(1)}\u00a0${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function duration(s) {
  if (s < 1) return `${Math.round(1000 * s)}\u00a0ms`;
  return s < 100 ? `${+s.toFixed(s < 10 ? 1 : 0)}\u00a0s` : `${Math.round(s / 60)}\u00a0min`;
}

// `name` is a tag, then its classes: "p.faint". Strings become text nodes, so nothing that a model
// or a user wrote is ever read as HTML.
function element(name, ...children) {
  const [tag, ...classes] = name.split("."), made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children);
  return made;
}

function keyed(key, made) {
  made.dataset.key = key;
  return made;
}

// `shares` maps a colour's class to its part of the bar.
function bar(shares) {
  return element("div.bar", ...Object.entries(shares).map(([colour, share]) => {
    const part = element(`div.${colour}`);
    part.style.width = `${100 * share}%`;
    return part;
  }));
}

// Like replaceChildren, but it reuses the nodes that are there, so that the selection survives.
function update(parent, ...children) {
  const identity = (node, index) => `${node.nodeName} ${node.dataset?.key ?? index}`;
  const old = new Map([...parent.childNodes].map((node, index) => [identity(node, index), node]));
  const nodes = children.map((child, index) => {
    const wanted = child instanceof Node ? child : new Text(child), name = identity(wanted, index);
    const node = old.get(name);
    old.delete(name);
    return node ? copyInto(node, wanted) : wanted;
  });
  for (const node of old.values()) node.remove();
  let next = null;
  for (const node of nodes.reverse()) {
    const stays = node.parentNode === parent && (node.nextSibling === next || isSelected(node));
    if (!stays) parent.insertBefore(node, next);
    next = node;
  }
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function copyInto(node, wanted) {
  if (node instanceof Text) {
    const {anchorNode, focusNode} = getSelection();
    const endsSelection = isSelected(node) && [anchorNode, focusNode].includes(node);
    if (node.data !== wanted.data && !endsSelection) node.data = wanted.data;
    return node;
  }
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    if (name === "style") node.style.cssText = wanted.style.cssText; // the CSP forbids the attribute
    else if (wanted.hasAttribute(name)) node.setAttribute(name, wanted.getAttribute(name));
    else node.removeAttribute(name);
  }
  update(node, ...wanted.childNodes);
  return node;
}

// Gives a successful response, or throws an Error that a user can read.
async function call(path, signal, body) {
  const key = sessionStorage.getItem(KEY_ITEM), headers = key ? {authorization: `Bearer ${key}`} : {};
  if (body) headers["content-type"] = "application/json";
  const options = {signal, headers, method: body ? "POST" : "GET", body: body && JSON.stringify(body)};
  const response = await fetch(path, options).catch(() => {
    throw new Error(signal.aborted ? "The server does not answer." : "The server cannot be reached.");
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), {status: response.status});
}
