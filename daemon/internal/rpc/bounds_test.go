package rpc

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestARequestIsMeasuredBeforeItIsDecoded(t *testing.T) {
	var request struct {
		Volumes []struct{ Name string }
		Texts   []string
	}
	assert.ErrorContains(t, Decode([]byte(`{"Volumes":[{}`+strings.Repeat(",{}", maxObjects)+`]}`), &request), "at most")
	assert.ErrorContains(t, Decode([]byte(`{"Volumes":[null`+strings.Repeat(",null", maxValues)+`]}`), &request), "at most")
	assert.Empty(t, request.Volumes)
	assert.NoError(t, Decode([]byte(`{"Texts":["\\", "\"`+strings.Repeat(",{", maxValues)+`"]}`), &request), "text is not counted")
}

func TestTextIsNeverChangedSilently(t *testing.T) {
	var text string
	for _, bad := range []string{"\"\xff\"", `"\udcff"`, `"\ud83d"`, `"\ud83dx\ude00"`} {
		assert.ErrorContains(t, Decode([]byte(bad), &text), "not UTF-8", bad)
	}
	assert.NoError(t, Decode([]byte(`"\ud83d\ude00 \\udcff"`), &text))
	assert.Equal(t, `😀 \udcff`, text)
}
