package erofs

import (
	"fmt"
	"slices"
	"strings"
)

const (
	xattrHeaderSize = 12
	xattrEntrySize  = 4
	maxXattrName    = 255
	maxXattrValue   = 0xffff
	// i_xattr_icount has 16 bits: one for the header and one for each further word.
	maxXattrsSize = xattrHeaderSize + 4*(0xffff-1)
)

// Xattr is an extended attribute, with its value as getxattr(2) returns it.
type Xattr struct{ Name, Value string }

// SupportsXattr reports whether name lies in a namespace that EROFS has.
func SupportsXattr(name string) bool {
	index, _ := splitXattr(name)
	return index != 0
}

// splitXattr gives the EROFS_XATTR_INDEX_* of name, or 0, and the rest of name.
func splitXattr(name string) (index byte, suffix string) {
	switch name {
	case "system.posix_acl_access":
		return 2, ""
	case "system.posix_acl_default":
		return 3, ""
	}
	namespace, suffix, _ := strings.Cut(name, ".")
	switch {
	case suffix == "":
		return 0, ""
	case namespace == "user":
		return 1, suffix
	case namespace == "trusted":
		return 4, suffix
	case namespace == "security":
		return 6, suffix
	}
	return 0, ""
}

func checkXattrs(xattrs []Xattr) error {
	for _, x := range xattrs {
		if !SupportsXattr(x.Name) || len(x.Name) > maxXattrName || strings.Contains(x.Name, "\x00") {
			return fmt.Errorf("the attribute name %.300q is %w", x.Name, ErrInvalid)
		}
		if len(x.Value) > maxXattrValue {
			return fmt.Errorf("attribute %q with over %d bytes is %w", x.Name, maxXattrValue, ErrInvalid)
		}
	}
	if xattrsSize(xattrs) > maxXattrsSize {
		return fmt.Errorf("a file with over %d bytes of attributes is %w", maxXattrsSize, ErrInvalid)
	}
	return nil
}

func xattrsSize(xattrs []Xattr) int64 {
	if len(xattrs) == 0 {
		return 0
	}
	size := int64(xattrHeaderSize)
	for _, x := range xattrs {
		_, suffix := splitXattr(x.Name)
		size += roundUp(int64(xattrEntrySize+len(suffix)+len(x.Value)), 4)
	}
	return size
}

func sortedXattrs(xattrs []Xattr) []Xattr {
	return slices.SortedFunc(slices.Values(xattrs), func(a, b Xattr) int { return strings.Compare(a.Name, b.Name) })
}

// appendXattrs appends the inline attribute area to b, whose length is a
// multiple of four.
func appendXattrs(b []byte, xattrs []Xattr) []byte {
	if len(xattrs) == 0 {
		return b
	}
	b = append(b, zeros[:xattrHeaderSize]...)
	for _, x := range sortedXattrs(xattrs) {
		index, suffix := splitXattr(x.Name)
		b = append(b, byte(len(suffix)), index)
		b = le.AppendUint16(b, uint16(len(x.Value)))
		b = append(append(b, suffix...), x.Value...)
		b = append(b, zeros[:-len(b)&3]...)
	}
	return b
}
