// Requests to the server, the API key, and failures in words for the reader.

// Several servers can share a host, each under its own path.
const ROOT = new URL("..", import.meta.url).pathname;
const STORED_KEY = `ap2serve key ${ROOT}`;

// The server's own deadline is 60 s by default, and its message says more than ours. An upload gets longer.
const PATIENCE_MS = 65_000;
const SLOWEST_BYTES_A_MS = 50;

export class Failure extends Error {
  constructor(message, { needsKey = false, mayPass = false } = {}) {
    super(message);
    Object.assign(this, { needsKey, mayPass });
  }
}

// A browser that blocks storage throws. The key then lasts until the next reload.
export function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let key = stored((storage) => storage.getItem(STORED_KEY)) ?? "";

export const hasKey = () => key !== "";

export function useKey(given) {
  key = given;
  stored((storage) => (key ? storage.setItem(STORED_KEY, key) : storage.removeItem(STORED_KEY)));
}

function unreachable(error) {
  const message =
    error.name === "TimeoutError"
      ? "The server does not answer. It may be stuck or overloaded."
      : "The server cannot be reached. Check that it is running, and that you are connected.";
  throw new Failure(message, { mayPass: true });
}

const parsed = async (blob) => JSON.parse(await blob.text());

// A body that is text is JSON.
export async function fetchBlob(path, query, signal, body, method = body ? "POST" : "GET") {
  // No server has such a key, and fetch would throw at it.
  if (/[^!-~]/.test(key)) throw new Failure("That is not an API key.", { needsKey: true });
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (typeof body === "string") headers["Content-Type"] = "application/json";
  const bytes = (body instanceof FormData ? body.get("file") : body)?.size ?? 0;
  const late = new AbortController();
  setTimeout(() => late.abort(new DOMException("", "TimeoutError")), PATIENCE_MS + bytes / SLOWEST_BYTES_A_MS);
  const request = { method, headers, body, signal: AbortSignal.any([signal, late.signal]) };
  const response = await fetch(`${ROOT}${path}?${new URLSearchParams(query)}`, request).catch(unreachable);
  const content = await response.blob().catch(unreachable);
  if (response.ok) return content;
  const { status } = response;
  const reply = await parsed(content).catch(() => null);
  throw new Failure(reply?.error ?? `The server, or a proxy before it, answered with status ${status}.`, {
    needsKey: status === 401,
    mayPass: status >= 500 || [404, 408, 429].includes(status),
  });
}

export async function fetchJson(path, query, signal, body) {
  const reply = await parsed(await fetchBlob(path, query, signal, body)).catch(() => {
    throw new Failure("Something other than ap2serve answered, such as a proxy's sign-in page.", { mayPass: true });
  });
  signal.throwIfAborted();
  return reply;
}
