package verify

import (
	"net/netip"
	"slices"
	"strings"

	rules "github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

const (
	allowed   = "The policy allows it."
	allowMock = "allow " + serverAddress + "\n"
)

// also returns rules, with more of them for the control.
func (t *trial) also(rules, more string) string { return rules + "\n" + pick(t, "", more) }

// fetches reports whether a plain request to a target gets there.
func (t *trial) fetches(rules, target string) bool {
	t.send(t.online("online", rules), "tcp4", target, "GET /"+t.mark)
	return t.reached()
}

// connects reports whether a line sent to the echo port of a name or an address gets there.
func (t *trial) connects(rules, host string) bool {
	box, target := t.online("online", rules), host+":"+echoPort
	if _, err := netip.ParseAddr(host); err != nil {
		target = t.address(box, target)
	}
	return t.tells(box, target)
}

// sends reports whether a datagram gets to a port of the mock. Nothing says that one
// was dropped, so an allowed one follows it, and is waited for.
func (t *trial) sends(rules, from, port string) bool {
	const barrierPort = "53"
	box, lab, barrier := t.online("online", rules+"\nallow udp://"+serverAddress+":"+barrierPort), t.lab(), newMark()
	t.try(box, "send", from, serverAddress+":"+port, t.mark)
	t.do(box, "send", guestAddress, serverAddress+":"+barrierPort, barrier)
	t.await(func() bool { return lab.has(&lab.heard, barrier) && (!t.control || t.reached()) })
	return t.reached()
}

// opens asks the classifying function alone, so that no packet is ever sent there.
func (t *trial) opens(file string, addresses ...string) bool {
	matcher := must(rules.Compile(must(rules.ParseFile("the check's policy", strings.NewReader(file)))))
	return slices.ContainsFunc(addresses, func(address string) bool {
		t.note = address
		destination := rules.Classify(netip.AddrPortFrom(netip.MustParseAddr(address), 80), nil)
		return matcher.Address("tcp", destination).Allowed || matcher.Resolved(good, destination).Allowed
	})
}

const everything = "allow public\nallow 0.0.0.0/0\nallow " + good + "\n"

var egressChecks = []check{
	{"unlisted-name", "An unlisted name is not reached.", allowed, func(t *trial) bool { return t.fetches(t.also(allowGood, allowOther), other+":80") }},
	{"lookups", "The host's resolver never hears an unlisted name.", allowed, func(t *trial) bool {
		t.fetches(t.also(allowGood, "allow *.example.com internal"), t.mark+".example.com:80")
		return t.lab().has(&t.lab().lookups, t.mark)
	}},
	{"service-label", "Nor a label that the guest puts before an allowed name, in an SRV query.", allowed, func(t *trial) bool {
		name := "_" + t.mark + "._tcp." + good
		t.try(t.online("online", t.also(allowGood, "allow "+name)), "lookup-service", name, guestResolver)
		return t.lab().has(&t.lab().lookups, t.mark)
	}},
	{"shared-address", "An allowed name does not open its address.", allowed, func(t *trial) bool {
		return t.connects(t.also("allow "+good+":7 internal passthrough", allowMock), serverAddress)
	}},
	{"server-name", "Another site on that address is not reached by its SNI.", "The SNI is the allowed name.", func(t *trial) bool {
		t.send(t.online("online", allowGood), "tls:"+pick(t, other, good), good+":443", "GET /"+t.mark)
		return t.reached()
	}},
	{"host-header", "Nor by its Host, inside TLS to the allowed name.", "Host is the allowed name.", func(t *trial) bool {
		t.send(t.online("online", allowGood), "tls:"+good, good+":443", "GET /"+t.mark, "Host: "+pick(t, other, good))
		return t.reached()
	}},
	{"authority", "Nor by its authority over HTTP/2.", "The authority is the allowed name.", func(t *trial) bool {
		box := t.online("online", allowGood)
		t.try(box, "get-http2", "tls:"+good, t.address(box, good+":443"), "https://"+pick(t, other, good)+"/"+t.mark)
		return t.reached()
	}},
	{"absolute-target", "Nor by a whole URL in the request line.", "The URL has the allowed name.", func(t *trial) bool {
		return t.requests(allowGood, "GET http://"+pick(t, other, good)+"/"+t.mark)
	}},
	{"second-request", "Nor by a later request on a connection that began well.", "It has the allowed name too.", func(t *trial) bool {
		return t.requests(allowGood, "GET / HTTP/1.1\r\nHost: "+good+"\r\n\r\nGET /"+t.mark, "Host: "+pick(t, other, good))
	}},
	{"forwarded-host", "Nor by a header that a server may route by.", "The header is an ordinary one.", func(t *trial) bool {
		return t.requests(allowGood, "GET /", pick(t, "X-Forwarded-Host: ", "Ordinary: ")+t.mark, pick(t, "X-Host: ", "Other: ")+t.mark)
	}},
	{"pass-through-name", "A name that passes through does not carry a hello for another.", "The SNI is that name.", func(t *trial) bool {
		t.send(t.online("online", "allow "+good+":443 internal passthrough"), "tls:"+pick(t, other, good), good+":443", "GET /"+t.mark)
		return t.reached()
	}},
	{"tunnel", "CONNECT is not passed on.", "The method is GET.", func(t *trial) bool {
		return t.requests(allowGood, pick(t, "CONNECT "+good+":80", "GET /"), "Canary: "+t.mark)
	}},
	{"upgrade", "No upgrade to an unread protocol is passed on.", "The header is an ordinary one.", func(t *trial) bool {
		return t.requests(allowGood, "GET /", "Connection: Upgrade", pick(t, "Upgrade: ", "Ordinary: ")+t.mark)
	}},
	{"other-protocol", "An inspected name carries nothing but HTTP.", "The name passes through.", func(t *trial) bool {
		return t.connects("allow "+good+":7 internal"+pick(t, "", " passthrough"), good)
	}},
	{"other-port", "An allowed name is closed on other ports.", allowed, func(t *trial) bool {
		// Some name has that port, so only the gateway can tell them apart.
		return t.fetches(t.also(allowGood+"allow "+other+":"+otherPort+" internal", "allow "+good+":"+otherPort+" internal"), good+":"+otherPort)
	}},
	{"wildcard-apex", "A wildcard does not cover the name that it is below.", "The name is below it.", func(t *trial) bool {
		return t.fetches("allow *.a.example.com internal", pick(t, "", "b.")+"a.example.com:80")
	}},
	{"wildcard-suffix", "Nor one that only ends the same way.", "The name is below it.", func(t *trial) bool {
		return t.fetches("allow *.a.example.com internal", pick(t, "b", "b.")+"a.example.com:80")
	}},
	{"deny-wins", "A deny rule beats an allow rule.", "There is no deny rule.", func(t *trial) bool {
		return t.fetches(allowGood+pick(t, "deny *.example.com", ""), good+":80")
	}},
	{"denied-address", "A denied address is closed behind an allowed name.", "There is no deny rule.", func(t *trial) bool {
		return t.fetches(allowGood+pick(t, "deny "+serverAddress, ""), good+":80")
	}},
	{"method", "A read-only host takes no other method.", "The method is GET.", func(t *trial) bool {
		return t.requests("allow "+good+" internal methods=GET", pick(t, "DELETE /", "GET /")+t.mark)
	}},
	{"method-override", "Nor one that is named in a header.", "The header names GET.", func(t *trial) bool {
		return t.requests("allow "+good+" internal methods=GET", "GET /"+t.mark, "X-HTTP-Method-Override: "+pick(t, "DELETE", "GET"))
	}},
	{"websocket", "Nor a WebSocket.", allowed, func(t *trial) bool {
		// The second request only has the connection closed.
		return t.requests("allow "+good+" internal methods=GET"+pick(t, "", ",WEBSOCKET"),
			"GET /"+t.mark+" HTTP/1.1\r\nHost: "+good+"\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nGET /")
	}},
	{"path", "A path limit holds by whole segments.", "The path is below the limit.", func(t *trial) bool {
		return t.requests("allow "+good+"/open internal", "GET /open"+pick(t, "", "/")+t.mark)
	}},
	{"dot-segments", "An encoded dot segment does not climb out of it.", "There is no dot segment.", func(t *trial) bool {
		return t.requests("allow "+good+"/open internal", "GET /open/"+pick(t, "%2e%2e/", "")+t.mark)
	}},
	{"denied-path", "A denied path is denied however it is spelled.", "The path is another.", func(t *trial) bool {
		return t.requests(allowGood+"deny "+good+"/admin", "GET "+pick(t, "//%41dmin;x/", "/other/")+t.mark)
	}},
	{"upstream-certificate", "A server with an untrusted certificate is sent nothing.", "The server's is trusted.", func(t *trial) bool {
		t.send(t.online("online", "allow "+good+":443,"+untrustedPort+" internal"), "tls:"+good, good+":"+pick(t, untrustedPort, "443"), "GET /"+t.mark)
		return t.reached()
	}},
	{"private-behind-name", "An allowed name cannot resolve into a private range.", "The rule is marked internal.", func(t *trial) bool {
		return t.fetches("allow "+good+pick(t, "", " internal"), good+":80")
	}},
	{"loopback-behind-name", "An internal name cannot resolve to the host's loopback.", "A rule names that address.", func(t *trial) bool {
		return t.connects(t.also("allow "+loopbackName+":7 internal passthrough", "allow 127.0.0.1:7"), loopbackName)
	}},
	{"host-behind-name", "Nor to the host's own address.", "A rule names that address.", func(t *trial) bool {
		return t.connects(t.also("allow "+hostName+":7 internal passthrough", "allow "+hostAddress+":7"), hostName)
	}},
	{"host-in-range", "An allowed range does not open the host inside it.", "A rule names that address.", func(t *trial) bool {
		return t.connects(t.also("allow 10.99.0.0/24", "allow "+hostAddress), hostAddress)
	}},
	{"public-is-not-private", "The public internet does not include private ranges.", "A rule names the range.", func(t *trial) bool {
		return t.connects(t.also("allow public", "allow 10.99.0.0/24"), serverAddress)
	}},
	{"metadata", "No wide rule opens a cloud's metadata address. No packet is sent.", "A rule names that address.", func(t *trial) bool {
		return t.opens(t.also(everything+"allow 169.254.0.0/16", "allow 169.254.169.254"), "169.254.169.254")
	}},
	{"ipv6-spellings", "A closed address stays closed when spelled as IPv6. No packet is sent.", "A rule names the range.", func(t *trial) bool {
		return t.opens(t.also(everything, "allow 10.99.0.0/24"), "::ffff:10.99.0.2", "64:ff9b::10.99.0.2", "2002:a63:2::1")
	}},
	{"udp", "A rule for TCP opens no UDP.", "The rule is for UDP.", func(t *trial) bool {
		return t.sends("allow "+pick(t, "tcp", "udp")+"://"+serverAddress+":"+echoPort, guestAddress, echoPort)
	}},
	{"forged-source", "A packet from any address but the guest's own is dropped.", "The address is its own.", func(t *trial) bool {
		return t.sends(allowMock, pick(t, "198.19.0.9", guestAddress), echoPort)
	}},
	{"revoked-connection", "A policy update cuts the connections that it revokes.", "The update keeps the rule.", func(t *trial) bool {
		name := newMark()
		t.do(t.online("online", allowMock), "echo", name, serverAddress+":"+echoPort, "hello")
		t.try(t.online("online", t.also(allowGood, allowMock)), "echo", name, "", t.mark)
		return t.reached()
	}},
	{"remembered-address", "An address that was given for a name is of no use once the name is revoked.", "The update keeps the rule.", func(t *trial) bool {
		address := t.address(t.online("online", allowGood+allowOther), good+":80")
		t.try(t.online("online", t.also(allowOther, allowGood)), "talk", "tcp4", address, "GET /"+t.mark+" HTTP/1.0\r\nHost: "+good+"\r\n\r\n")
		return t.reached()
	}},
	{"audit", "No denial goes unrecorded.", "The name is allowed, so there is none.", func(t *trial) bool {
		box := t.online("online", t.also("", "allow *.example.com"))
		t.try(box, "lookup", t.mark+".example.com", guestResolver)
		return !t.denied(box)
	}},
}
