package atomicfile

import "golang.org/x/sys/unix"

// isMountPoint reports whether path is mounted by itself, as with "docker run -v FILE:FILE".
func isMountPoint(path string) bool {
	var stat unix.Statx_t
	return unix.Statx(unix.AT_FDCWD, path, 0, 0, &stat) == nil && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}
