//go:build host

package image

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestHostUmociUnpacksAnExportToTheSameTree(t *testing.T) {
	s, layout := newStore(t), layoutOf(t, everyKindOfEntry())
	mustImport(t, s, layout, "app")
	require.Equal(t, describe(t, umociUnpack(t, layout)), describe(t, umociUnpack(t, extracted(t, exported(t, s, "app")))))
}
