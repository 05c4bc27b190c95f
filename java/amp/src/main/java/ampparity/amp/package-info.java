/**
 * This package has automatic mixed precision for JavaCPP-PyTorch: {@link ampparity.amp.Autocast}
 * and {@link ampparity.amp.GradScaler}, equal to torch's bit for bit.
 */
package ampparity.amp;
