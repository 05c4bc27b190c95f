package ampparity.bridge;

import com.google.gson.JsonObject;
import java.util.Arrays;
import java.util.Locale;
import java.util.Map;
import java.util.stream.Collectors;
import java.util.stream.Stream;

/** One call of the protocol. Each is a record, named and with fields as in protocol/ops.py. */
sealed interface Op permits ScalerOp, TensorOp, RegionOp, ProcessOp {
  Map<String, Class<? extends Op>> KINDS =
      Stream.of(Op.class.getPermittedSubclasses())
          .flatMap(family -> Arrays.stream(family.getPermittedSubclasses()))
          .collect(Collectors.toUnmodifiableMap(Op::nameOf, kind -> kind.asSubclass(Op.class)));

  void apply(World world) throws Exception;

  /** Scalers and regions are made outside any scope, as in a program that has one for each step. */
  default boolean hasScope() {
    return true;
  }

  static Op of(JsonObject request) {
    Class<? extends Op> kind = KINDS.get(request.get("op").getAsString());
    if (kind == null) {
      throw new IllegalArgumentException("Unknown op " + request.get("op"));
    }
    return Json.GSON.fromJson(request, kind);
  }

  private static String nameOf(Class<?> kind) {
    return kind.getSimpleName().replaceAll("(?<=.)([A-Z])", "_$1").toLowerCase(Locale.ROOT);
  }
}
