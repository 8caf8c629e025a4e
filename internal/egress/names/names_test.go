package names

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// mirrored is a table with the copy that an engine would keep, and that one's labels.
type mirrored struct {
	*Table
	copy   *Table
	labels map[netip.Addr]string
	err    error
}

func newMirrored(t *testing.T) *mirrored {
	m := &mirrored{labels: map[netip.Addr]string{}}
	var err error
	m.copy, err = NewTable(Saved{}, func(c Change) error {
		if m.err != nil {
			return m.err
		}
		if c.Evict != nil {
			delete(m.labels, c.Evict.LabelKey())
		}
		m.labels[c.Add.LabelKey()] = c.Add.Name
		return nil
	})
	require.NoError(t, err)
	m.Table, err = NewTable(Saved{}, m.copy.Apply)
	require.NoError(t, err)
	return m
}

func give(t *testing.T, table *Table, name string) netip.Addr {
	addr, err := table.Address(name)
	require.NoError(t, err)
	return addr
}

func TestAFullTableKeepsTheNamesInUse(t *testing.T) {
	m := newMirrored(t)
	used, unused := give(t, m.Table, "used.example.com"), give(t, m.Table, "unused.example.com")
	for i := range 70_000 {
		name := fmt.Sprintf("n%d.example.com", i)
		if addr := give(t, m.Table, name); m.Name(addr) != name || m.Name(used) != "used.example.com" {
			t.Fatalf("name %d at %s spoiled the table", i, addr)
		}
		if i == 2*Max {
			require.Empty(t, m.Name(unused))
		}
	}
	assert.Len(t, m.labels, Max)
	assert.True(t, maps.Equal(m.labels, m.Save().Labels()))

	inherited, err := FromLabels(m.labels)
	require.NoError(t, err)
	heir, err := NewTable(inherited, nil)
	require.NoError(t, err)
	assert.Equal(t, used, give(t, heir, "used.example.com"))
}

func TestAnAddressIsGivenOnlyOnceItIsKept(t *testing.T) {
	m := newMirrored(t)
	m.err = errors.New("no memory")
	for range 2 {
		_, err := m.Address("example.com")
		require.ErrorIs(t, err, m.err)
	}
	m.err = nil
	assert.Equal(t, "example.com", m.copy.Name(give(t, m.Table, "example.com")))
	assert.Len(t, m.labels, 1)
}

func TestAChangeThatDoesNotFitIsRefused(t *testing.T) {
	m := newMirrored(t)
	give(t, m.Table, "example.com")
	for _, c := range []Change{
		{Add: Binding{"example.com", 2}},
		{Add: Binding{"example.org", 1}},
		{Add: Binding{"Example.org", 2}},
		{Add: Binding{"a\nb", 2}},
		{Add: Binding{"example.org", 2}, Evict: &Binding{"example.net", 1}},
		{Add: Binding{"example.org", 2}, Evict: &Binding{"example.com", 3}},
	} {
		assert.ErrorIs(t, m.copy.Apply(c), ErrDamaged, "%v", c)
	}
	assert.Len(t, m.labels, 1)
}
