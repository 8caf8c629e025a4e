package cli

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/sys/text"
)

// maxSecretFileBytes is past the engine's limit, which gives the better error.
const maxSecretFileBytes = 64 << 10

// parseSecrets reads --secret-file NAME:FILE, and --secret as
//
//	NAME@RULE [header=H]... [query=P]... [body=F]... [aws=PART] [expires=DURATION] [unscrubbed]
//
// No error quotes a flag whole, since someone may have put a value in it.
func parseSecrets(bindings, files []string) (secrets []bulkhead.Secret, err error) {
	find := func(name string) int {
		return slices.IndexFunc(secrets, func(s bulkhead.Secret) bool { return s.Name == name })
	}
	now := time.Now()
	for _, text := range bindings {
		s, err := parseBinding(text, now)
		if err != nil {
			return nil, fmt.Errorf("--secret: %w", err)
		}
		switch i := find(s.Name); {
		case i < 0:
			secrets = append(secrets, s)
		case !sameOptions(s, secrets[i]):
			return nil, fmt.Errorf("--secret: give %s the same header=, query=, body=, aws=, expires= and unscrubbed for each of its hosts", s.Name)
		default:
			secrets[i].Hosts = append(secrets[i].Hosts, s.Hosts...)
		}
	}
	for _, pair := range files {
		name, path, ok := strings.Cut(pair, ":")
		i := find(name)
		if !ok || i < 0 || secrets[i].Value != "" {
			return nil, errors.New("--secret-file: use NAME:FILE, once for each NAME that --secret binds to a host")
		}
		value, err := readUpTo(path, maxSecretFileBytes)
		if err != nil {
			return nil, fmt.Errorf("--secret-file: %w", err)
		}
		secrets[i].Value = text.Decode(value)
		if secrets[i].Value == "" {
			return nil, fmt.Errorf("--secret-file: %s is empty", path)
		}
	}
	for i := range secrets {
		s := &secrets[i]
		if s.Value == "" {
			s.Value = os.Getenv(s.Name)
		}
		if s.Value == "" {
			return nil, fmt.Errorf("--secret: $%[1]s is not set here; export it (sudo needs --preserve-env=%[1]s), or use --secret-file %[1]s:FILE", s.Name)
		}
	}
	return secrets, nil
}

func sameOptions(a, b bulkhead.Secret) bool {
	return slices.Equal(a.Headers, b.Headers) && slices.Equal(a.Query, b.Query) && slices.Equal(a.Body, b.Body) &&
		a.AWS == b.AWS && a.Expires.Equal(b.Expires) && a.Unscrubbed == b.Unscrubbed
}

func parseBinding(text string, now time.Time) (s bulkhead.Secret, err error) {
	name, rest, _ := strings.Cut(text, "@")
	words := strings.Fields(rest)
	if len(words) == 0 || name == "" || strings.ContainsAny(name, "=: ") {
		return s, errors.New("use NAME@HOST; the value comes from $NAME or --secret-file, never from the command line")
	}
	s.Name = name
	rule := words[0]
	for _, word := range words[1:] {
		switch key, value, _ := strings.Cut(word, "="); strings.ToLower(key) {
		case "header", "headers":
			s.Headers = append(s.Headers, strings.Split(value, ",")...)
		case "query":
			s.Query = append(s.Query, strings.Split(value, ",")...)
		case "body":
			s.Body = append(s.Body, strings.Split(value, ",")...)
		case "aws":
			if value == "" || s.AWS != "" {
				return s, errors.New("aws= takes one of key-id, secret-key and session-token")
			}
			s.AWS = strings.ToLower(value)
		case "unscrubbed":
			s.Unscrubbed = true
			if value != "" {
				return s, errors.New("unscrubbed takes no value")
			}
		case "expires":
			life, err := time.ParseDuration(value)
			if err != nil || life <= 0 || !s.Expires.IsZero() {
				return s, errors.New("expires= takes one duration, such as 30m")
			}
			s.Expires = now.Add(life)
		default:
			rule += " " + word
		}
	}
	s.Hosts = []string{rule}
	_, err = bulkhead.ParseAllow(rule)
	return s, err
}

// checkSecretsStayOut refuses an environment that would hand the guest a secret's
// value, as "-e TOKEN" beside "--secret TOKEN@..." does.
func checkSecretsStayOut(spec *bulkhead.Spec) error {
	if spec.Policy == nil {
		return nil
	}
	for _, s := range spec.Policy.Secrets {
		if slices.ContainsFunc(spec.Env, func(entry string) bool { return strings.HasPrefix(entry, s.Name+"=") }) {
			return fmt.Errorf("%s is a secret, so the guest gets a placeholder for it; remove it from --env", s.Name)
		}
	}
	return nil
}
