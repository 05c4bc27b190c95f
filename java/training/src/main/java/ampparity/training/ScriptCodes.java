package ampparity.training;

import java.util.Map;
import java.util.function.LongPredicate;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Argument;
import org.bytedeco.pytorch.Block;
import org.bytedeco.pytorch.BlockArrayRef;
import org.bytedeco.pytorch.Function;
import org.bytedeco.pytorch.FunctionSchema;
import org.bytedeco.pytorch.IValueOptional;
import org.bytedeco.pytorch.JitNode;
import org.bytedeco.pytorch.Value;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.Layout;
import org.bytedeco.pytorch.global.torch.MemoryFormat;

/**
 * In TorchScript a dtype, a layout or a memory format is an integer, and libtorch crashes on a
 * wrong one. Only the compiled function shows which integers those are.
 */
final class ScriptCodes {
  private static final Map<String, LongPredicate> BY_PARAMETER =
      Map.of(
          "dtype",
          ScriptCodes::isDtype,
          "out_dtype",
          ScriptCodes::isDtype,
          "layout",
          code -> code == Layout.Strided.value || code == Layout.Sparse.value,
          "memory_format",
          code -> code >= 0 && code < MemoryFormat.NumOptions.value);

  private ScriptCodes() {}

  /** Throws unless each is None, or a constant that libtorch knows. */
  static void check(Function function, Field source) {
    try (PointerScope scope = new PointerScope()) {
      check(torch.toGraphFunction(function).graph().block(), source);
    }
  }

  private static void check(Block block, Field source) {
    long end = block.return_node().address();
    for (JitNode node = block.param_node().next(); node.address() != end; node = node.next()) {
      BlockArrayRef inner = node.blocks();
      for (long i = 0; i < inner.size(); i++) {
        check(inner.at(i), source);
      }
      FunctionSchema schema = node.maybeSchema();
      Argument parameters = Pointer.isNull(schema) ? null : schema.arguments();
      for (long i = 0; parameters != null && i < parameters.limit(); i++) {
        String name = AtenOperator.nameOf(parameters.getPointer(i));
        if (BY_PARAMETER.containsKey(name) && !isKnown(node.input(i), BY_PARAMETER.get(name))) {
          throw source.invalid("gives " + schema.name().getString() + " an unknown " + name);
        }
      }
    }
  }

  private static boolean isKnown(Value value, LongPredicate codes) {
    IValueOptional constant = torch.toIValue(value);
    return constant.has_value() && (constant.get().isNone() || codes.test(constant.get().toInt()));
  }

  private static boolean isDtype(long code) {
    return Literals.DTYPES.values().stream().anyMatch(dtype -> dtype.value == code);
  }
}
