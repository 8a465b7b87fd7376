// Requests to the server.

export class ConnectionError extends Error {
  message = "The app has stopped, so changes are not saved. Run `wsod-fss app` again, and open the URL that it prints.";
}

/** Return the response, or throw an error with the server's message. */
export async function fetchResponse(path, options) {
  const response = await fetch(`/api/${path}`, options).catch(() => null);
  if (!response || response.status === 401) throw new ConnectionError();
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  throw new Error(error);
}

/** Send `body` as JSON, unless it is `FormData`, and return the parsed response. */
export async function requestJson(method, path, body) {
  const content = body instanceof FormData
    ? { body }
    : { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  return (await fetchResponse(path, { method, ...content })).json();
}
