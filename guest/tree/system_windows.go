package tree

import (
	"io/fs"
	"os"
)

const readFlags = os.O_RDONLY

func inodeOf(fs.FileInfo) inode { return inode{} }
