package trust

import (
	"encoding/binary"
	"strings"
)

// sqliteFile returns a database of one table, in the format of sqlite.org/fileformat.html. A value
// is nil, a string, bytes, or an int below 128. The rows must fit a page of 32 KiB.
func sqliteFile(table string, columns []string, rows [][]any) []byte {
	const fileHeader, tablePage = 100, 2
	schema := sqliteCell(1, []any{"table", table, table, tablePage, "CREATE TABLE " + table + " (" + strings.Join(columns, ", ") + ")"})
	var cells [][]byte
	needed := fileHeader + len(schema)
	for i, row := range rows {
		cells = append(cells, sqliteCell(i+1, row))
		needed += len(cells[i]) + 2
	}
	pageSize := 4096
	for pageSize < needed {
		pageSize *= 2
	}

	file := make([]byte, 2*pageSize)
	copy(file, "SQLite format 3\x00")
	binary.BigEndian.PutUint16(file[16:], uint16(pageSize))
	copy(file[18:], []byte{1, 1, 0, 64, 32, 32}) // no write-ahead log, no reserved bytes, and three constants
	binary.BigEndian.PutUint32(file[28:], 2)     // pages
	binary.BigEndian.PutUint32(file[44:], 4)     // the schema's format
	binary.BigEndian.PutUint32(file[56:], 1)     // UTF-8
	sqliteLeaf(file[:pageSize], fileHeader, [][]byte{schema})
	sqliteLeaf(file[pageSize:], 0, cells)
	return file
}

// sqliteLeaf fills a page of a table, whose header starts at that offset.
func sqliteLeaf(page []byte, offset int, cells [][]byte) {
	const tableLeaf = 13
	header, content := page[offset:], len(page)
	for i, cell := range cells {
		content -= len(cell)
		copy(page[content:], cell)
		binary.BigEndian.PutUint16(header[8+2*i:], uint16(content))
	}
	header[0] = tableLeaf
	binary.BigEndian.PutUint16(header[3:], uint16(len(cells)))
	binary.BigEndian.PutUint16(header[5:], uint16(content))
}

// sqliteCell encodes a row, of at most 40 values so that its header's size takes one byte.
func sqliteCell(id int, row []any) []byte {
	header, body := []byte{0}, []byte(nil)
	for _, value := range row {
		kind := 0
		switch value := value.(type) {
		case int:
			kind, body = 1, append(body, byte(value))
		case []byte:
			kind, body = 12+2*len(value), append(body, value...)
		case string:
			kind, body = 13+2*len(value), append(body, value...)
		}
		header = appendVarint(header, kind)
	}
	header[0] = byte(len(header))
	cell := appendVarint(nil, len(header)+len(body))
	cell = appendVarint(cell, id)
	return append(append(cell, header...), body...)
}

// appendVarint puts the high bits first, unlike package binary's.
func appendVarint(out []byte, n int) []byte {
	for shift := 21; shift > 0; shift -= 7 {
		if n>>shift > 0 {
			out = append(out, 0x80|byte(n>>shift))
		}
	}
	return append(out, byte(n)&0x7f)
}
