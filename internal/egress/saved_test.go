package egress

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
)

func restoreNames(data []byte) (*names.Table, error) {
	s, err := decodeSaved(data)
	if err != nil {
		return nil, err
	}
	return names.NewTable(s.Saved, func(names.Change) error { return nil })
}

func TestBadSavedStateIsRefused(t *testing.T) {
	for data, want := range map[string]string{
		`{"version":2,"names":7}`: "upgrade Bulkhead",
		`{"version":1`:            "damaged",
		`{}`:                      "damaged",
		`{"version":1,"names":[{"name":"127.1","slot":1}]}`:                   "damaged",
		`{"version":1,"names":[{"name":"a","slot":1},{"name":"b","slot":1}]}`: "damaged",
	} {
		_, err := restoreNames([]byte(data))
		assert.ErrorContains(t, err, want, data)
	}
}

func TestAFullTableOfTheLongestNamesCanBeRestored(t *testing.T) {
	full := saved{Version: savedVersion}
	for i := range names.Max {
		full.Names = append(full.Names, names.Binding{Name: fmt.Sprintf("%063d.%063d.%063d.%057d.com", i, 0, 0, 0), Slot: uint16(i)})
	}
	data, err := json.Marshal(full)
	require.NoError(t, err)
	table, err := restoreNames(data)
	require.NoError(t, err)
	assert.Len(t, table.Save().Names, names.Max)
}

func FuzzSavedNames(f *testing.F) {
	f.Add([]byte(`{"version":1,"last":65535,"names":[{"name":"example.com","slot":1}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		table, err := restoreNames(data)
		if err != nil {
			return
		}
		addr, err := table.Address("new.example.com")
		require.NoError(t, err)
		require.Equal(t, "new.example.com", table.Name(addr))
		again, err := names.NewTable(table.Save(), nil)
		require.NoError(t, err)
		require.Equal(t, table.Save(), again.Save())
	})
}
