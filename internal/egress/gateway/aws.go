package gateway

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/sigv4"
)

// The values of [api.Secret.AWS].
const (
	awsKeyID        = "key-id"
	awsSecretKey    = "secret-key"
	awsSessionToken = "session-token"
)

const (
	tokenHeader = "X-Amz-Security-Token"
	// maxSkew is AWS's own. With more, a guest could have requests signed for use after its
	// secret is withdrawn.
	maxSkew = 15 * time.Minute
)

// awsPart returns "" for an ordinary secret.
func awsPart(s api.Secret) string {
	if s.AWS != "" || len(s.Headers)+len(s.Query)+len(s.Body) > 0 {
		return s.AWS
	}
	switch s.Name {
	case "AWS_ACCESS_KEY_ID":
		return awsKeyID
	case "AWS_SECRET_ACCESS_KEY":
		return awsSecretKey
	case "AWS_SESSION_TOKEN":
		return awsSessionToken
	}
	return ""
}

func (s *secret) isAWS() bool { return len(s.places[inSignature]) > 0 }

// signing holds the real credentials for one request.
type signing struct {
	*sigv4.Signature
	keyID, key, token string
}

// inSignature prepares to sign the request again, if the guest signed it with the placeholder of a
// key that is bound to it. A request that is signed with some other key is left alone.
func (s *swap) inSignature(original *http.Request, m *message) {
	var keys []*secret
	var placeholders []string
	for _, c := range s.secrets {
		if c.boundTo(s.request, place{inSignature, awsSecretKey}) {
			keys, placeholders = append(keys, c), append(placeholders, c.placeholder)
		}
	}
	signature, i := sigv4.Match(original, s.request.path, m.body, placeholders)
	if signature == nil {
		s.refuseUnsigned(m)
		return
	}
	switch {
	case signature.Presigns:
		s.refusal = "the request is signed in its query as well as its Authorization header; use only the header"
	case !signature.CanSign():
		s.refusal = "the gateway cannot sign this kind of payload, such as a stream of events, with the secret " + keys[i].name
	case time.Since(signature.Time).Abs() > maxSkew:
		s.refusal = "the request's X-Amz-Date is over 15 minutes from the host's time; set the clock, and sign it again"
	case sigv4.NeedsBody(m.header) && !m.held:
		s.refusal = "the secret " + keys[i].name + " changed during the request; send it again"
	}
	s.signing = &signing{Signature: signature}
	s.signing.key = s.choose(keys[i], place{inSignature, awsSecretKey})
	s.signing.keyID = s.credential(signature.KeyID, awsKeyID)
	s.signing.token = s.credential(m.header.Get(tokenHeader), awsSessionToken)
	m.header.Del("Authorization")
	m.header.Del(tokenHeader)
}

// credential returns what to send for a key's ID or a token, which the guest may hold outright.
func (s *swap) credential(written, part string) string {
	c := s.secretFor(written)
	if c == nil {
		return written
	}
	sent := s.choose(c, place{inSignature, part})
	if sent == written && s.refusal == "" {
		s.refusal = "the secret " + c.name + " is not bound to this request as an AWS " + part + "; give it the key's hosts, and aws=" + part
	}
	return sent
}

// refuseUnsigned explains what the server would only call an unknown key.
func (s *swap) refuseUnsigned(m *message) {
	authorization := m.header.Get("Authorization")
	i := slices.IndexFunc(s.secrets, func(c *secret) bool {
		return c.goesIn(s.request, inSignature) &&
			(strings.Contains(authorization, c.placeholder) || m.header.Get(tokenHeader) == c.placeholder || strings.Contains(m.query, c.placeholder))
	})
	if i < 0 {
		return
	}
	s.refusal = "the request holds the secret " + s.secrets[i].name + ", but "
	switch {
	case authorization == "":
		s.refusal += "the gateway cannot sign a presigned URL; sign in the Authorization header"
	case !strings.HasPrefix(authorization, sigv4.Algorithm+" "):
		s.refusal += "the gateway signs only with " + sigv4.Algorithm + ", and not with SigV2 or SigV4a"
	default:
		s.refusal += "no AWS secret-key that is bound to this request has signed it, with its host and X-Amz-Date"
	}
}

// changeBody is for a body that another secret has gone into.
func (s *signing) changeBody(m *message) {
	if s != nil {
		s.SetBody(m.header, m.body)
	}
}

// sign comes last, so that the signature covers what is sent, and the host that was checked.
func (s *signing) sign(out *http.Request, scrub *scrubber) {
	if s == nil {
		return
	}
	if s.token != "" {
		out.Header.Set(tokenHeader, s.token)
	}
	signature := s.Sign(out, rawPath(out.URL), s.keyID, s.key)
	if scrub != nil {
		scrub.add(signature) // S3 quotes one that it refuses.
	}
}
