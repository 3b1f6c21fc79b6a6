"""The other tests here prove nothing unless the proxy does the harm that it claims."""

import http.client

import loopback
import pytest


def ask(proxy, method, url, body=None):
    connection = http.client.HTTPConnection(proxy.url.removeprefix("http://"))
    try:
        connection.request(method, url.removeprefix("s3:/"), body, {"x-amz-acl": "public-read"})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


@pytest.mark.parametrize(("fault", "status"), [("error", 500), ("throttle", 503), ("forbid", 403)])
def test_a_refusal_does_not_reach_the_server(proxy, bucket, fault, status):
    proxy.fault = lambda request: fault
    assert ask(proxy, "PUT", f"{bucket}/a", b"abcd")[0] == status
    proxy.reset()
    assert ask(proxy, "GET", f"{bucket}?list-type=2")[1].count(b"<Key>") == 0


@pytest.mark.parametrize(("fault", "acted"), [("cut", False), ("lost", True)])
def test_a_connection_ends_before_or_after_the_server_acts(proxy, bucket, fault, acted):
    proxy.fault = lambda request: fault
    with pytest.raises(ConnectionError):
        ask(proxy, "PUT", f"{bucket}/a", b"abcd")
    proxy.reset()
    assert ask(proxy, "GET", f"{bucket}?list-type=2")[1].count(b"<Key>") == acted


def test_a_body_is_cut_short_and_requests_are_recorded(proxy, bucket):
    ask(proxy, "PUT", f"{bucket}/a", b"abcd")
    assert ask(proxy, "GET", f"{bucket}/a") == (200, b"abcd")
    proxy.fault = lambda request: "short"
    with pytest.raises(http.client.IncompleteRead):
        ask(proxy, "GET", f"{bucket}/a")
    seen = [(r.method, r.sent, r.status, r.fault) for r in proxy.requests]
    assert seen == [("PUT", 4, 200, None), ("GET", 0, 200, None), ("GET", 0, 200, "short")]


def test_random_faults_follow_the_seed_and_not_the_order():
    requests = [loopback.Request("GET", f"/bucket/{n}", "", {}, 0) for n in range(1000)]
    faults = list(map(loopback.at_random(0.1, seed=1), requests))
    assert faults == list(map(loopback.at_random(0.1, seed=1), requests[::-1]))[::-1]
    assert faults != list(map(loopback.at_random(0.1, seed=2), requests))
    assert 860 < faults.count(None) < 940
    assert set(faults) == {None, *loopback.PASSING}
