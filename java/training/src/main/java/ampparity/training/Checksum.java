package ampparity.training;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.util.HexFormat;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.zip.CRC32;

/**
 * This is the CRC-32 of a whole file, header included. It stands in the header as eight hex digits,
 * which count as zeros.
 */
final class Checksum {
  static final String KEY = "crc32";
  static final String WRITER = "amp-parity";
  static final String BLANK = "00000000";

  private static final Pattern FIELD = Pattern.compile("\"crc32\":\"([0-9a-f]{8})\"");

  private Checksum() {}

  /** Returns where its digits are in a file with this header, or -1. */
  static long position(byte[] header) {
    Matcher field = FIELD.matcher(new String(header, StandardCharsets.ISO_8859_1));
    return field.find() ? Long.BYTES + field.start(1) : -1;
  }

  static String of(FileChannel file, long position) throws IOException {
    CRC32 crc = new CRC32();
    ByteBuffer piece = ByteBuffer.allocate(1 << 20);
    for (long start = 0; file.read(piece.clear(), start) > 0; start += piece.limit()) {
      piece.flip();
      long end = Math.min(position + BLANK.length(), start + piece.limit());
      for (long i = Math.max(position, start); i < end; i++) {
        piece.put((int) (i - start), (byte) '0');
      }
      crc.update(piece);
    }
    return digits(crc);
  }

  static String digits(CRC32 crc) {
    return HexFormat.of().toHexDigits((int) crc.getValue());
  }
}
