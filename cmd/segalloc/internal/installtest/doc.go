// Package installtest tests the project as users get it: from a git URL, and from the archives.
//
// The tests that build and install have the build tag install, and are make install-test.
// They ask nothing of github.com: a repository in a temporary directory stands in for it.
package installtest
