/** This package has what a Java training run needs beside AMP to be the Python run, bit for bit. */
package ampparity.training;
