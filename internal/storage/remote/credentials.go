package remote

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/minio/minio-go/v7/pkg/credentials"
)

const (
	// issuerTimeout bounds a request for temporary keys, and metadataTimeout one to an
	// instance's own service, which most hosts lack.
	issuerTimeout   = 30 * time.Second
	metadataTimeout = 2 * time.Second
	askAgain        = time.Minute
)

// credentialsOf takes the first source that is set up, in the order of AWS's own tools. A source
// that then fails is an error, where a chain would go on to another identity.
func credentialsOf(c *Config) *credentials.Credentials {
	issued := &credentials.IAM{Client: &http.Client{Timeout: issuerTimeout}}
	switch {
	case !c.Ambient || c.AccessKey != "":
		return credentials.NewStaticV4(c.AccessKey, c.SecretKey, c.SessionToken)
	case os.Getenv("AWS_WEB_IDENTITY_TOKEN_FILE") != "":
		issued.Endpoint = os.Getenv("AWS_ENDPOINT_URL_STS")
		return credentials.New(issued)
	}
	// This reads the file now, which a daemon may be unable to later.
	shared := credentials.NewFileAWSCredentials("", "")
	if keys, _ := shared.GetWithContext(nil); keys.AccessKeyID != "" {
		return shared
	}
	switch {
	case os.Getenv("AWS_CONTAINER_CREDENTIALS_FULL_URI")+os.Getenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") != "":
		return credentials.New(issued)
	case strings.EqualFold(os.Getenv("AWS_EC2_METADATA_DISABLED"), "true"):
		return credentials.NewStaticV4("", "", "")
	}
	return credentials.New(&instanceRole{IAM: credentials.IAM{
		Endpoint: os.Getenv("AWS_EC2_METADATA_SERVICE_ENDPOINT"),
		Client:   &http.Client{Timeout: metadataTimeout, Transport: &http.Transport{DisableKeepAlives: true}}, // and no proxy
	}})
}

// instanceRole is anonymous for as long as the host has never had a role.
type instanceRole struct {
	credentials.IAM
	had bool
}

func (r *instanceRole) RetrieveWithCredContext(c *credentials.CredContext) (credentials.Value, error) {
	keys, err := r.IAM.RetrieveWithCredContext(c)
	switch {
	case err == nil:
		r.had = true
		return keys, nil
	case r.had:
		return keys, fmt.Errorf("renew the instance's keys: %w", err)
	}
	r.SetExpiration(time.Now().Add(askAgain), 0)
	return credentials.Value{SignerType: credentials.SignatureAnonymous}, nil
}
