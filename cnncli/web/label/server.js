// Talking to the server. Requests go one after another, so each sees what the one before it saved.

let last = Promise.resolve();

function request(url, options) {
  const answer = last.then(async () => {
    const response = await fetch(url, options).catch(() => {
      throw new Error("The server does not answer. Start cnn label again, and this page will go on.");
    });
    const body = await response.json().catch(() => ({}));
    if (!response.ok) throw new Error(body.error ?? `The server failed (${response.status}). Its terminal says why.`);
    return body;
  });
  last = answer.catch(() => {});
  return answer;
}

export const get = (route, query = {}) => request(`api/${route}?${new URLSearchParams(query)}`, { cache: "no-store" });

export const post = (route, body = {}) =>
  request(`api/${route}`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });
