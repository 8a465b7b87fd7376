import re

import pytest


def list_requests(client):
    """Return (method, path) of every route, and of one that does not exist."""
    requests = [("GET", "/missing")]
    for rule in client.application.url_map.iter_rules():
        path = re.sub("<.*>", "0", rule.rule.replace("<path:filename>", "main.js"))
        requests += [(method, path) for method in rule.methods]
    return requests


@pytest.mark.parametrize("query", ["", "?token=", "?token=wrong", "?token=%C3%A9"])
def test_every_route_requires_the_token(open_client, query):
    client = open_client().application.test_client()
    responses = [client.open(path + query, method=method) for method, path in list_requests(client)]
    assert {response.status_code for response in responses} == {401}
    assert not any("Set-Cookie" in response.headers for response in responses)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "localhost:81"},
        {"Origin": "http://example.test"},
        {"Origin": "http://localhost:81"},
        {"Origin": "null"},
    ],
)
def test_every_route_refuses_another_host_or_origin(open_client, headers):
    client = open_client()
    statuses = {
        client.open(f"{path}?token={client.access.token}", method=m, headers=headers).status_code
        for m, path in list_requests(client)
    }
    assert statuses == {403}


def test_the_cookie_authorizes_only_the_apps_own_page(open_client):
    client = open_client()
    cookie = client.get_cookie("wsod_fss_80")
    assert (cookie.http_only, cookie.same_site) == (True, "Strict")
    assert client.get("/api/state", headers={"Origin": "http://localhost"}).status_code == 200
    assert client.get("/api/state", headers={"Sec-Fetch-Site": "same-site"}).status_code == 403


def test_the_launch_token_works_once(open_client):
    client = open_client()
    path = f"/api/state?token={client.access.create_single_use_token()}"
    first, second = client.application.test_client(), client.application.test_client()
    assert [first.get(path).status_code, second.get(path).status_code] == [200, 401]
    assert first.get("/api/state").status_code == 200


def test_files_outside_the_image_directory_are_not_served(open_client, image_directory, tmp_path):
    (image_directory / "a.png").rename(tmp_path / "outside.png")
    (image_directory / "a.png").symlink_to(tmp_path / "outside.png")
    (image_directory / "b_link.png").symlink_to("b.png")
    client = open_client()
    for suffix in ("", "/pixels", "/thumbnail"):
        assert "symlink to a file outside" in client.get(f"/api/images/0{suffix}").json["error"]
        assert client.get(f"/api/images/2{suffix}").status_code == 200
        assert client.get(f"/api/images/6{suffix}").status_code == 404
    assert client.get("/static/../routes.py").status_code == 404
    assert client.post("/api/directory", json={"path": str(tmp_path)}).status_code == 400
