"use strict";
// Everything from the run enters the page as text nodes, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  // A module's path may break after any dot.
  const parts = (text) => text.split(/(?<=\w\.)(?=[A-Za-z_])/).flatMap((part) => [part, element("wbr", "")]);
  const isBroken = (child) => className.includes("wrap") && typeof child === "string";
  node.append(...children.flatMap((child) => (isBroken(child) ? parts(child) : child)));
  return node;
}

function figure(value, digits = 3) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) return value.toExponential(digits - 1);
  return String(Number(value.toPrecision(digits)));
}

function drawIn(parent, tag, attributes, text) {
  const node = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text ?? "";
  return parent.appendChild(node);
}

